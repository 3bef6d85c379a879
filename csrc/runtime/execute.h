// Runs a program's steps in C++, as torch_reduce_ops/_runtime/execute.py does in Python.
#pragma once

#include "runtime/plans.h"

namespace redux::runtime {

// The tensors that a program's steps refer to. The scratch memory is undefined if there is none.
using Buffers = c10::SmallVector<at::Tensor, kMaxBuffers>;

// Returns false as soon as a kernel refuses its input or fails to launch.
bool execute(const std::vector<Step>& steps, const Buffers& buffers, void* stream);

}  // namespace redux::runtime
