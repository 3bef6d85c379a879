"""Runs each kernel family of the GPU backends a few times. For `scripts/sanitize gpu`.

Arguments such as `triton-rows` choose some of PARTS.
"""

import itertools
import sys
from random import Random
from unittest import mock

import fuzz
import oracle
import torch
from layouts import CUDA_FAMILIES, LAYOUTS, STRIDED_VIEWS, Layout
from row_calls import CUDA_ROW_KERNELS, check, over_dim_1, random
from samples import strided
from support import Target, on_a_small_gpu
from torch.utils._pytree import tree_map_only

import torch_reduce_ops as redux
from torch_reduce_ops._operators.products.triton import tma
from torch_reduce_ops._operators.tile_check import KINDS, disagreeing_tiles

REDUCERS = [("sum", torch.bfloat16), ("bitwise_xor_reduce", torch.uint8), ("argmax", torch.float32)]
ONE_VERY_LONG_ROW = Layout((2**24 + 5,), 0)
ROW_OPS = ["softmax", "cross_entropy", "layer_norm"]
ADDS = [((1001,), (1,), 0), ((1001,), (1,), 1), ((40, 64), (128, 1), 0), ((9, 7), (9, 1), 0)]
ADDS += [((72, 136), (1, 72), 0), ((70, 33), (1, 71), 1)]


def reductions(target):
    for layout in LAYOUTS.values():
        for op, dtype in REDUCERS:
            if layout.suits(op):
                target.check(op, layout.make(op, dtype, "cuda"), dim=layout.dim)
    target.check("sum", ONE_VERY_LONG_ROW.make("sum", torch.float32, "cuda"))
    for shape, strides, offset in ADDS:
        left = strided("sum", torch.float16, "cuda", shape)
        target.check("add", left, strided("sum", torch.float16, "cuda", shape, strides, offset))
    if target.backend == "cuda":
        for layout, (op, dtype) in itertools.product(STRIDED_VIEWS.values(), REDUCERS):
            if layout.suits(op):
                target.check(op, layout.make(op, dtype, "cuda"), dim=layout.dim)
        target.check("sum", torch.randn(4099, 2100, device="cuda").t())  # With a concurrent fold.
        with on_a_small_gpu():
            for (_, op, dtype, layout), offset in itertools.product(CUDA_FAMILIES.values(), (0, 3)):
                target.check(op, layout._replace(offset=offset).make(op, dtype, "cuda"), dim=layout.dim)


def rows(target):
    for op, (_, shape) in itertools.product(ROW_OPS, CUDA_ROW_KERNELS):
        if len(shape) == 2 or (target.backend == "cuda" and op != "layer_norm"):
            args, options = over_dim_1(op, random(target, torch.bfloat16, *shape))
            with on_a_small_gpu():  # With no options, cross-entropy also takes its mean.
                check(target, op, args, {} if op == "cross_entropy" else options)


def tiles(target):
    for size in (133, 136):  # The first is misaligned.
        assert not any(disagreeing_tiles(kind, torch.device("cuda"), torch.bfloat16, size) for kind in KINDS)


def products(target):
    for dtype, height, depth in ((torch.float16, 3, 515), (torch.float32, 3, 128), (torch.float32, 20, 515)):
        target.check("linear", random(target, dtype, height, depth), random(target, dtype, 67, depth))
    # initcheck misses some of what TMA writes. The check of tiles covers that: its results start as NaN.
    with mock.patch.object(tma, "_result_view", return_value=None):
        for seed in range(24):
            fuzz.check_call(fuzz.draw_call(Random(seed), 20_000, ["products", "attention"]), [target])


def groups(target):
    values, index = torch.randn(20_000, 8), (torch.rand(20_000) ** 30 * 5).long()  # A group of over a chunk.
    for input in (values, values[:, 0]):
        fuzz.check_call(fuzz.Call("group_reduce", ["sum", input, index, 5], {"dim": 0}, None), [target])
        fuzz.check_call(fuzz.Call("cumsum", [input], {"dim": 0}, None), [target])
    for seed in range(32):
        fuzz.check_call(fuzz.draw_call(Random(seed), kinds=["groups"]), [target])


def sampling(target):
    for seed in range(24):
        fuzz.check_call(fuzz.draw_call(Random(seed), kinds=["sampling"]), [target])


def _drawn_calls(target, kind, count, most_elements):
    """Checks each call once. Under a sanitizer, `check_call` fails when it makes a first call again."""
    for seed in range(count):
        call = fuzz.draw_call(Random(seed), most_elements, [kind])
        fuzz.check_on(target, call, oracle.expected(call.op, *call.inputs, **call.options))
        leaves = [tensor.cuda().requires_grad_() for tensor in call.inputs]
        options = tree_map_only(torch.Tensor, torch.Tensor.cuda, call.options)
        results = getattr(redux, call.op)(*leaves, **options)
        torch.autograd.grad(results, leaves, results)


def convolutions(target):
    _drawn_calls(target, "convolution", 40, 20_000)


def recurrences(target):
    _drawn_calls(target, "recurrence", 24, 100_000)


def covers(target):
    """The kernels that only `invariant` calls, and those for lopsided shapes. Values are held to torch's."""
    table, few, many = torch.randn(300, 40), torch.randint(300, (9,)), torch.randint(300, (40_000,))
    images, weight, long = torch.randn(3, 8, 5, 7), torch.randn(8), torch.randn(2, 300_001)
    calls = [
        *((torch.index_add, table, 0, index, torch.randn(len(index), 40)) for index in (few, many)),
        (torch.index_add, torch.zeros(1 << 20), 0, many, torch.randn(len(many))),
        (torch.scatter_add, table, 1, torch.randint(40, (300, 8)), table),
        *((torch.index_copy, table, 0, index, table[index]) for index in (few, many)),
        (torch.index_copy, torch.zeros(1 << 20), 0, many, many.float()),
        (torch.group_norm, images, 2, weight, weight),
        (torch.std, long, 1),
        (torch.dot, *long),
        (torch.mm, long, long.T),
    ]

    def with_gradient(function, input, *rest):
        result = function(input := input.detach().requires_grad_(), *rest)
        return result, *torch.autograd.grad(result, input, result)

    for function, *args in calls:
        expected = with_gradient(function, *tree_map_only(torch.Tensor, _widened, args))
        with redux.invariant(strict=True):
            found = with_gradient(function, *tree_map_only(torch.Tensor, torch.Tensor.cuda, args))
        for one, other in zip(found, expected, strict=True):
            assert (one.cpu() - other).abs().max() <= 1e-4 * other.abs().max(), function


def _widened(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


PARTS = {
    f"{backend}-{part.__name__}": (backend, part)
    for backend, parts in {
        "cuda": (reductions, rows, recurrences),
        "triton": (reductions, rows, tiles, products, convolutions, recurrences, groups, sampling, covers),
        "cute": (reductions,),
    }.items()
    for part in parts
}

for name in sys.argv[1:] or PARTS:
    backend, part = PARTS[name]
    with redux.use_backend(backend):
        part(Target(backend, "cuda"))
    print(f"{name}: every result is right")
