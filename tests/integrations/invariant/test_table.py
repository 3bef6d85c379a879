"""Holds the table of what `invariant` vouches for against PyTorch's own samples."""

import contextlib
import functools
import itertools
import random

import numpy as np
import pytest
import torch
from support import assert_same_bits, bits, threads
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_reduce_ops as redux
from torch_reduce_ops._integrations.switch.covers import covers_by_operator
from torch_reduce_ops._integrations.switch.table import Verdict, verdict_on

pytestmark = pytest.mark.filterwarnings("ignore")
PARTS, BATCH = 4, 67

# Their results are random, hold memory that was never written, or come from the sample's own code.
UNDETERMINED = ("empty", "new_empty", "resize", "as_strided", "jiterator")
# Under vmap, torch itself computes these from other operators than it does alone.
RECOMPOSED_BY_VMAP = {
    "addmm",
    "addbmm",
    "linspace",
    "logspace",
    "nn.functional.binary_cross_entropy_with_logits",
}


def samples(part, dtype, device):
    pytest.importorskip("expecttest", reason="op_db needs the extra [test]")
    from torch.testing._internal.common_methods_invocations import op_db  # Slow to import.

    random.seed(0)
    np.random.seed(0)
    for info in op_db[part::PARTS]:
        if dtype in info.supported_dtypes(device) and not info.name.startswith(UNDETERMINED):
            cases = list(itertools.islice(info.sample_inputs_func(info, device, dtype, False), 40))
            for case in cases[:: len(cases) // 8 + 1]:
                if (
                    torch.is_tensor(case.input)
                    and case.input.layout == torch.strided
                    and case.input.numel() < 5000
                ):
                    yield info, case


def results(info, case, input):
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, (case.args, case.kwargs))  # Some are written to.
    found = tree_leaves(info.op(input, *args, **kwargs))
    return [each for each in found if torch.is_tensor(each) and each.layout == torch.strided]


def with_gradient(info, case):
    torch.manual_seed(0)
    wants = info.supports_autograd and case.input.is_floating_point()
    input = case.input.detach().requires_grad_(wants)
    found = results(info, case, input)
    if not (found and found[0].requires_grad and found[0].is_floating_point()):
        return found
    grad = torch.arange(found[0].numel(), device=input.device).view(found[0].shape).cos().to(found[0].dtype)
    return [*found, *torch.autograd.grad(found[0], input, grad, allow_unused=True)]


@pytest.mark.parametrize("part", range(PARTS))
def test_every_operator_keeps_its_meaning(device, part):
    expected = []
    for info, case in samples(part, torch.float64, device):
        with contextlib.suppress(RuntimeError):  # Some need a library that this torch lacks.
            if not case.kwargs.get("dropout_p"):
                expected.append((info, case, with_gradient(info, case)))
    assert len(expected) > 500
    wrong = []
    with redux.invariant():
        for info, case, wanted in expected:
            try:
                torch.testing.assert_close(
                    with_gradient(info, case), wanted, equal_nan=True, rtol=1e-5, atol=1e-5
                )
            except (AssertionError, RuntimeError, TypeError, IndexError, ValueError) as error:
                wrong.append(f"{info.name} {case.summary()}: {str(error)[:200]}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("part", range(PARTS))
def test_what_is_vouched_for_has_the_same_bits_in_a_batch(device, part):
    compared, differing = set(), set()
    cases = list(samples(part, torch.float32, device))
    with redux.invariant(strict=True):
        for info, case in cases:
            try:
                alone = results(info, case, case.input)
                batched = torch.vmap(functools.partial(results, info, case))(
                    torch.stack([case.input] * BATCH)
                )
            except (RuntimeError, ValueError):
                continue  # It is not vouched for, is random, or cannot be batched.
            compared.add(info.name)
            for one, many in zip(alone, batched, strict=True):
                if not one.is_complex() and not (bits(many) == bits(one)).all():
                    differing.add(info.name)
    assert len(compared) > 80 and differing <= RECOMPOSED_BY_VMAP


def pointwise_operators():
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::") and "polynomial" not in name:
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            is_like = packet.endswith("_backward") and verdict_on(operator) is Verdict.VOUCHED
            is_like &= "pool" not in packet and "slice" not in packet and "select" not in packet
            if (torch.Tag.pointwise in operator.tags or is_like) and not operator._schema.is_mutable:
                yield operator


def pointwise_call(operator, dtype, signed):
    """From a function that picks elements to the result on those."""
    numbers = {"number": 1.7, "float": 0.7, "int": 0, "bool": False}
    arguments = {}
    for each in operator._schema.arguments:
        kind = str(each.type)
        if kind == "Tensor":
            arguments[each.name] = (torch.rand(1024) * 4 - 2 if signed else torch.rand(1024)).to(dtype)
        elif each.name == "approximate":
            arguments[each.name] = "tanh" if signed else "none"
        elif kind in numbers or not each.has_default_value():
            arguments[each.name] = numbers.get(kind)

    def call(pick):
        result = operator(
            **{name: pick(each) if torch.is_tensor(each) else each for name, each in arguments.items()}
        )
        return bits(tree_leaves(result)[0].double())

    return call


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_no_elementwise_operator_depends_on_an_elements_place(dtype):
    def by_place():
        for operator, signed in itertools.product(pointwise_operators(), (False, True)):
            call = pointwise_call(operator, dtype, signed)
            try:
                whole, strided = call(lambda x: x), call(lambda x: x.repeat_interleave(2)[::2])
                if whole.shape != (1024,):
                    continue
                short = torch.cat([call(lambda x, at=at: x[at : at + 31]) for at in range(0, 310, 31)])
            except (RuntimeError, TypeError, AttributeError, IndexError):
                continue  # It takes no such arguments.
            if not (torch.equal(whole, strided) and torch.equal(whole[:310], short)):
                yield operator.name()

    assert any(by_place())
    with redux.invariant():
        assert set(by_place()) == set()


@pytest.mark.parametrize("count", [2, 3, 7])
def test_elementwise_operators_on_any_number_of_threads(count):
    x = torch.randn(250_000)
    with redux.invariant():
        for function in (torch.nn.functional.silu, lambda x: torch.nn.functional.gelu(x, approximate="tanh")):
            with threads(1):
                expected = function(x)
            with threads(count):
                for length in (20_001, 32768, 65535, 100_003, 250_000):
                    assert_same_bits(function(x[:length]), expected[:length])


def test_in_place_and_out_forms_are_found():
    names = {each.name().removeprefix("aten::") for each in covers_by_operator()}
    wanted = "addmm_ addmm.out mm.out cumsum_ index_add_ scatter_add.out _index_put_impl_ silu_ sigmoid.out"
    assert set(wanted.split()) <= names
