"""Runs every check on CPU tensors, for which Inductor is made to generate Triton and interpret it.

It needs TRITON_INTERPRET=1 and replaces parts of torch, so it is a program of its own. Given a folder, it
only writes there the code that Inductor generates for some products under sums.
"""

import sys
from pathlib import Path

import numpy
import torch
import torch._inductor.compile_fx
import triton.language as tl
from checks import CHECKS, compiled_code, products_under_sums
from torch._inductor import scheduler
from triton.runtime import interpreter

from torch_reduce_ops._integrations import inductor

INSTRUCTIONS = {"add": numpy.add, "mul": numpy.multiply, "div": numpy.divide, "sqrt": numpy.sqrt}


def run_instruction(text, registers, operands, dtype, *_):
    """Stands in for `tl.inline_asm_elementwise`, which the interpreter lacks."""
    values = INSTRUCTIONS[text.partition(".")[0]](*(operand.handle.data for operand in operands))
    return tl.tensor(interpreter.TensorHandle(values, dtype), operands[0].type)


def reduce(self, values, original=interpreter.ReduceOps.apply):
    """Combines all pairs at once. The interpreter would call our function for one pair at a time."""
    if "redux" not in self.combine_fn.fn.__name__:
        return original(self, values)
    assert (self.axis, values.shape[-1]) == (len(values.shape) - 1, 2)
    return self.combine_fn(*tl.split(values))


interpreter.ReduceOps.apply = reduce
tl.inline_asm_elementwise = run_instruction
scheduler.has_triton = lambda *_, **__: True
# These turn on the passes that reorder loops and merge reductions, as on a GPU.
scheduler._is_gpu_triton_backend = lambda *_: True
scheduler.BaseSchedulerNode.is_cpu = lambda self: False
scheduler.is_gpu = lambda device: sys._getframe(1).f_code.co_name == "_compute_attrs"
torch.utils._triton.triton_hash_with_backend = lambda: "interpreter"
torch._inductor.config.cpu_backend = "triton"
torch._inductor.config.compile_threads = 1
inductor.DEVICE = "cpu"
inductor.multiplies_in_pairs = lambda: True
inductor.fuse()

if folders := sys.argv[1:]:
    torch._inductor.config.emulate_precision_casts = True  # As under `invariant`.
    for number, (function, inputs) in enumerate(products_under_sums("cpu")):
        torch.compiler.reset()
        Path(folders[0], f"{number}.txt").write_text(compiled_code(function, *inputs))
    sys.exit()

for check in CHECKS:
    torch.compiler.reset()
    torch.manual_seed(0)
    check("cpu")
    print(check.__name__, flush=True)
