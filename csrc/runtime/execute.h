// Runs a program in C++, as torch_reduce_ops/_runtime/execute.py does in Python. A program is the
// work of one operator call: a list of steps, each of which launches a kernel or calls one of
// torch's operators.
#pragma once

#include "runtime/plans.h"

namespace redux::runtime {

// The tensors that the steps refer to by number: the inputs, then the results, and last the scratch
// memory that holds all temporaries. That last tensor is undefined if there are no temporaries.
using Buffers = c10::SmallVector<at::Tensor, kMaxBuffers>;

// Runs the steps in order. Returns false as soon as a kernel refuses its input or fails to launch.
bool execute(const std::vector<Step>& steps, const Buffers& buffers, void* stream);

}  // namespace redux::runtime
