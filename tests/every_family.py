"""Runs each kernel family of the named GPU backends a few times. For `scripts/sanitize gpu`."""

import itertools
import sys
from random import Random

import fuzz
import torch
from layouts import CUDA_FAMILIES, LAYOUTS, Layout
from row_calls import CUDA_ROW_KERNELS, check, over_dim_1, random
from samples import strided
from support import Target, on_a_small_gpu

import torch_reduce_ops as redux
from torch_reduce_ops._integrations.tiles import disagreeing_tiles

REDUCERS = [("sum", torch.bfloat16), ("bitwise_xor_reduce", torch.uint8), ("argmax", torch.float32)]
ONE_VERY_LONG_ROW = Layout((2**24 + 5,), 0)
ROW_OPS = ["softmax", "cross_entropy", "layer_norm"]
ADDS = [((1001,), (1,), 0), ((1001,), (1,), 1), ((40, 64), (128, 1), 0), ((9, 7), (9, 1), 0)]
ADDS += [((72, 136), (1, 72), 0), ((70, 33), (1, 71), 1)]

for backend in sys.argv[1:] or ["cuda", "triton", "cute"]:
    target = Target(backend, "cuda")
    with redux.use_backend(backend):
        for layout in LAYOUTS.values():
            for op, dtype in REDUCERS:
                if layout.suits(op):
                    target.check(op, layout.make(op, dtype, "cuda"), dim=layout.dim)
        target.check("sum", ONE_VERY_LONG_ROW.make("sum", torch.float32, "cuda"))
        for shape, strides, offset in ADDS:
            left = strided("sum", torch.float16, "cuda", shape)
            target.check("add", left, strided("sum", torch.float16, "cuda", shape, strides, offset))
        if backend != "cute":
            for op, (_, shape) in itertools.product(ROW_OPS, CUDA_ROW_KERNELS):
                if len(shape) == 2 or (backend == "cuda" and op != "layer_norm"):
                    args, options = over_dim_1(op, random(target, torch.bfloat16, *shape))
                    with on_a_small_gpu():  # With no options, cross-entropy also takes its mean.
                        check(target, op, args, {} if op == "cross_entropy" else options)
        if backend == "triton":
            for size in (133, 136):  # Only the second suits TMA.
                assert not disagreeing_tiles(torch.device("cuda"), torch.bfloat16, size)
            target.check("matmul", *(random(target, torch.float16, *each) for each in [(3, 515), (515, 9)]))
            for seed in range(48):
                fuzz.check_call(
                    fuzz.draw_call(Random(seed), kinds=["products", "attention", "groups"]), [target]
                )
        if backend == "cuda":
            with on_a_small_gpu():
                for _, op, dtype, layout in CUDA_FAMILIES.values():
                    for offset in (0, 3):
                        target.check(
                            op, layout._replace(offset=offset).make(op, dtype, "cuda"), dim=layout.dim
                        )
    print(f"{backend}: every result is right")
