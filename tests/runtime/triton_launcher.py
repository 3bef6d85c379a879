"""Holds the C++ runtime's launch of a Triton kernel against that kernel's own parameters, with no GPU.

A program, since it needs a Triton that compiles. Its argument is the library built from fake_driver.c.
"""

import ctypes
import re
import struct
import sys
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Tiled, Variant, build
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.program import ProgramBuilder
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import Operator

driver = ctypes.CDLL(sys.argv[1])
FUNCTION, PROGRAMS, INTEGERS = 0xF00D, 77, (-5, 2**40)
LAYOUTS = ([3, 48, 64], [4096, 64, 1]), ([16, 32], [32, 1])


@triton.jit
def kernel(cube, square, absent, scratch, out, first, second, PDL: tl.constexpr):
    total = tl.sum(cube.load([0, 0, 0]).to(tl.float32)) + tl.sum(square.load([0, 0]))
    tl.store(out + first, total + tl.load(absent) + tl.load(scratch + second))


class LoadedLaunch(Launch):
    def __call__(self, *tensors):
        """The first call, in Python, only compiles."""
        self._kernel = build(self.variant, 90)
        self._kernel.function = FUNCTION


pointers = (
    Tiled(torch.bfloat16, (1, 16, 64)),
    Tiled(torch.float32, (8, 16)),
    *[Pointer(torch.float32, 16)] * 3,
)
launch = LoadedLaunch(Variant(kernel, pointers, (("PDL", True),), 8), PROGRAMS, INTEGERS, 90, LAYOUTS)


def plan(problem):
    builder = ProgramBuilder(torch.device("cpu"))
    square = builder.temporary([16, 32], torch.float32)
    builder.add_step(launch, "input", square, None, builder.temporary([4], torch.float32), "out")
    return builder.build("probe")


class ProbeCall(NamedTuple):
    input: torch.Tensor


class Probe(Operator):
    name, parameters, call_type = "probe", "Tensor self", ProbeCall
    kernels = {"cpu": plan}  # noqa: RUF012

    def results(self, call):
        return [Operand.contiguous([9], torch.float32, call.input.device)]

    def plan(self, call, results, planner):
        planner.solve("a problem", input=call.input.narrow(0, 8, 64), out=results[0])


register(Probe())
x = torch.zeros(3 * 4096, dtype=torch.bfloat16)
torch.ops.redux.probe(x)

compiled = launch._kernel
entry = re.search(r"\.entry \w+\(([^)]*)\)", compiled.asm["ptx"])[1]
sizes = [
    {"b8": 128, "u32": 4, "u64": 8}[kind] for kind in re.findall(r"\.param (?:\.align \d+ )?\.(\w+)", entry)
]
(ctypes.c_int64 * 128).in_dll(driver, "argument_bytes")[: len(sizes)] = sizes
out = torch.ops.redux.probe(x)

assert ctypes.c_int64.in_dll(driver, "launches").value == 1
config = list((ctypes.c_int64 * 5).in_dll(driver, "config"))
assert config == [FUNCTION, PROGRAMS, 8 * 32, compiled.metadata.shared, 1]
rows = (ctypes.c_char * 128 * 128).in_dll(driver, "arguments")
passed = [
    list(struct.unpack("16q", row.raw))
    if size == 128
    else int.from_bytes(row.raw[:size], "little", signed=True)
    for row, size in zip(rows, sizes, strict=False)
]
cube_swizzle, square_swizzle = (tiling["swizzle"] for tiling in compiled.metadata.tensordesc_meta)
scratch = passed[7][0]
expected = [
    [x.data_ptr() + 16, 1, cube_swizzle, 64, 48, 3, 128, 8192, 64, 16, 1, *[0] * 5],
    *(3, 48, 64, 4096, 64, 1),
    [scratch, 2, square_swizzle, 32, 16, 128, 16, 8, *[0] * 8],
    *(16, 32, 32, 1),
    *(0, scratch + 16 * 32 * 4, out.data_ptr()),
    *INTEGERS,
]
assert scratch and passed[: len(expected)] == expected, passed
assert not any(passed[len(expected) :])  # Triton's own scratch pointers.
