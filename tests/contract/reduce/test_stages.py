"""Inputs that no kernel reads whole: they are reduced by subtrees or in pieces, and never copied whole."""

import math

import pytest
import torch
from samples import OPS_AND_DTYPES, sample
from support import Fenced, assert_same_bits, calls_in_python, name_of, peak_bytes, plan_of, replanning

import torch_reduce_ops as redux
from torch_reduce_ops._operators.reduce import plan
from torch_reduce_ops._operators.reduce.cuda import strided

# A shape as it lies in memory, the order of the dims in the view, the reduced dims, and the way taken.
LAYOUTS = {
    "channels last": ((3, 8, 24, 20), (0, 3, 1, 2), None, "subtrees of 64"),
    "transposed": ((8192 * 2, 3), (1, 0), None, "subtrees of 8192"),
    "two dims apart": ((37, 3, 8 * 31, 5), (0, 1, 2, 3), (0, 2), "subtrees of 8"),
    "within a chunk": ((5, 30, 16, 9), (0, 1, 2, 3), (0, 2), "subtrees of 16"),
    "odd and transposed": ((131, 211), (1, 0), None, "pieces"),
    "odd columns": ((101, 7, 99, 3), (0, 1, 2, 3), (0, 2), "pieces"),
    "short rows": ((9, 11, 3, 13, 5, 7), (0, 1, 2, 3, 4, 5), (1, 3, 5), "pieces"),
}


@pytest.fixture
def little_scratch(monkeypatch):
    monkeypatch.setattr(plan, "SCRATCH_BYTES", 20000)
    monkeypatch.setattr(plan, "_SMALLEST_IN_STAGES_BYTES", 0)
    monkeypatch.setattr(strided, "can_run", lambda _: False)  # As it does for a huge input.
    with replanning():
        yield


def way_taken(op, input, dims, **options):
    """Returns how the input is read, judging by the problems that the backend is given."""
    planned = plan_of(op, input, tuple(dims) if dims else None, **options)
    problems = [choice.problem for choice in planned.selector.choices]
    if "copy of input" in planned.program.name:
        return "pieces" if len(problems) > 1 else "one copy"
    return f"subtrees of {problems[0].geometry.length}"


def laid_out(name, op, dtype, device):
    shape, order, dims, _ = LAYOUTS[name]
    length = math.prod(shape[order[dim]] for dim in dims or order)
    return sample(op, dtype, shape, length).to(device).permute(order), dims


@pytest.mark.usefixtures("little_scratch")
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_operator_and_dtype(target, name):
    input, dims = laid_out(name, "mean", torch.float32, target.device)
    assert way_taken("mean", input, dims) == LAYOUTS[name][3]
    few = [("mean", torch.float32), OPS_AND_DTYPES[list(LAYOUTS).index(name) * 17 % len(OPS_AND_DTYPES)]]
    if target.interpreted and name not in ("channels last", "odd and transposed"):
        pytest.skip("too large for Triton's interpreter")
    for op, dtype in OPS_AND_DTYPES if target.fast else few:
        if dims is None or not op.startswith("arg"):
            target.check(op, laid_out(name, op, dtype, target.device)[0], dim=dims)


@pytest.mark.usefixtures("little_scratch")
@pytest.mark.parametrize("name", LAYOUTS)
def test_into_a_fenced_out(kernel_target, name):
    for op, dtype, step in (("vector_norm", torch.bfloat16, 1), ("sum", torch.float32, 3)):
        input, dims = laid_out(name, op, dtype, kernel_target.device)
        options = {"dim": dims, "keepdim": True}
        fenced = Fenced(kernel_target.check(op, input, **options), kernel_target.device, step, offset=1)
        kernel_target.check(op, input, **options, out=fenced.out)
        fenced.assert_intact()


@pytest.mark.usefixtures("little_scratch")
@pytest.mark.parametrize(
    ("op", "source", "dtype"),
    [
        ("sum", torch.int32, torch.float32),
        ("mean", torch.int8, torch.float16),
        ("mean", torch.bool, torch.float32),
        ("nansum", torch.float64, torch.bfloat16),
        ("prod", torch.float64, torch.float32),
    ],
    ids=name_of,
)
def test_conversions(kernel_target, op, source, dtype):
    for shape, dim in (((3, 20001), 1), ((20001, 3), 0), ((900, 31), 1)):
        input = sample(op, source, shape, shape[dim]).to(kernel_target.device)
        assert way_taken(op, input, [dim], dtype=dtype) == "pieces"
        kernel_target.check(op, input, dim=dim, dtype=dtype)


@pytest.mark.usefixtures("little_scratch")
@pytest.mark.parametrize("op", ["argmax", "argmin"])
def test_indices_of_several_long_rows_in_pieces(kernel_target, op):
    kernel_target.skip_if_interpreted()
    for dtype in (torch.int8, torch.float16):
        input = sample(op, dtype, (3, 3, 3, 20001), 20001).to(kernel_target.device)[:2, :2, :2]
        for layout in (input, input.movedim(3, 0).contiguous().movedim(0, 3)[..., ::2, :]):
            kernel_target.check(op, layout, dim=3)


def test_a_call_in_stages_does_not_lend_its_first_recipe_to_other_shapes(monkeypatch):
    monkeypatch.setattr(plan, "_SMALLEST_IN_STAGES_BYTES", 0)
    input = torch.randn(3, 8200)
    with replanning():
        assert "copy" not in redux.explain("mean", input[:, :16:2]).kernel
        redux.mean(input[:, :16:2])
        before = calls_in_python()
        result = redux.mean(input[:2])
        assert calls_in_python() == before
    assert_same_bits(result, redux.mean(input[:2].flatten()))


@pytest.mark.usefixtures("little_scratch")
@pytest.mark.parametrize(
    "call",
    [
        lambda x: redux.sum(x[:0], 0),
        lambda x: redux.sum(x[:0], 1),
        lambda x: redux.sum(x[:9], 1, dtype=torch.float16),
        lambda x: redux.nansum(x, 1, dtype=torch.float16),
        lambda x: redux.argmax(x.t()),
        lambda x: redux.mean(x[:128].t()),
        lambda x: redux.add(x, x[0].long()),
        lambda x: redux.add(x[:0], x[0]),
    ],
    ids=["fill", "empty", "copy", "pieces", "indexed pieces", "subtrees", "add with a copy", "empty add"],
)
def test_repeated_calls_stay_in_cpp(device, call):
    input = torch.randn(131, 211, device=device)
    first, before = call(input), calls_in_python()
    assert_same_bits(call(input), first)
    assert calls_in_python() == before


@pytest.mark.parametrize("source", [torch.bool, torch.uint8, torch.int8], ids=name_of)
def test_bytes_are_counted_in_place_while_no_float_would_round(kernel_target, source):
    for length, in_place in ((65536, True), (65537 * 3, source == torch.bool)):
        input = sample("sum", source, (3, length)).to(kernel_target.device)
        input[0] = True if source == torch.bool else 255 if source == torch.uint8 else -127
        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            assert ("copy of input" not in redux.explain("sum", input, 1, dtype=dtype).kernel) == in_place
            kernel_target.check("sum", input, dim=1, dtype=dtype)


@pytest.mark.parametrize("keepdim", [False, True])
def test_rows_that_are_broadcast_are_reduced_once(kernel_target, keepdim, monkeypatch):
    monkeypatch.setattr(plan, "_FEWEST_REPEATS_TO_SKIP", 1)
    for op, dtype in OPS_AND_DTYPES[:: 1 if kernel_target.fast else 23]:
        input = sample(op, dtype, (4, 1, 70, 1), 70).to(kernel_target.device)[1:].expand(3, 5, 70, 2)
        with replanning():
            assert "copy of out" in redux.explain(op, input, dim=2).kernel
            result = kernel_target.check(op, input, dim=2, keepdim=keepdim)
            fenced = Fenced(result, kernel_target.device, 2)
            kernel_target.check(op, input, dim=2, keepdim=keepdim, out=fenced.out)
        fenced.assert_intact()


@pytest.mark.parametrize(
    "call",
    [
        lambda new: (redux.sum, new(6001, 1).expand(6001, 6001)),
        lambda new: (redux.argmax, new(4001, 4001).t()),
        lambda new: (redux.vector_norm, new(8, 56, 56, 512).permute(0, 3, 1, 2)),
        lambda new: (lambda x: redux.nansum(x, 0, dtype=torch.float16), new(9001, 2001).double()),
        lambda new: (lambda x: redux.sum(x, dtype=torch.float32), new(4101, 4101) > 0),
    ],
    ids=["broadcast", "transposed", "channels last", "narrowed", "bools"],
)
def test_scratch_stays_under_32_mib(device, call):
    function, input = call(lambda *shape: torch.randn(shape, device=device))
    assert peak_bytes(lambda: function(input), device) <= 32 << 20
    if input.numel() < 2**25:
        assert_same_bits(function(input), function(input.contiguous()))


def test_the_backward_of_prod_takes_about_the_memory_of_torch(device):
    x = torch.rand(512, 512, device=device, requires_grad=True)
    our_peak, torch_peak = (
        peak_bytes(lambda y=y: torch.autograd.grad(y, x, y.detach()), device)
        for y in (redux.prod(x, 1), x.prod(1))
    )
    assert our_peak <= 1.5 * torch_peak
