"""Checks the covers, and the table of operators that `invariant` calls safe, on PyTorch's own samples.

The samples come from `op_db`. An `info` describes an operator, and a `case` holds one call's arguments.
"""

import contextlib
import copy
import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
from support import assert_same_bits, bits, threads
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_reduce_ops as redux
from torch_reduce_ops._integrations.switch.cover_kernels import cover_kernels
from torch_reduce_ops._integrations.switch.table import Status, status_of

pytestmark = pytest.mark.filterwarnings("ignore")
PARTS, BATCH, LARGE = 4, 67, 100_000

# Their results are random, hold memory that was never written, or come from the sample's own code.
UNDETERMINED = "empty new_empty resize as_strided jiterator"
# LAPACK may hang on a NaN, and an index made of one may lie anywhere.
NEED_FINITE_INPUTS = """
    linalg svd pca cholesky lu pinverse qr geqrf ormqr logdet matrix_exp nn.functional.max_unpool
    nn.functional.binary_cross_entropy multinomial bernoulli normal
"""
# torch's own results are no reference for these operators when an input is infinite or NaN:
# - var_mean and std_mean give NaN for an infinite mean.
# - The gradient of prod depends on the zeros in other rows.
# - The fused CPU attention turns a NaN query into zeros if the keys do not fill a SIMD vector, and the math
#   attention lets a hidden key's infinite score through. test_attention.py checks the right values.
WRONG_IN_TORCH_AT_EXTREMES = "var_mean std_mean prod masked.prod nn.functional.scaled_dot_product_attention"
# Their cost grows with the square of the length or faster, or their arguments must suit the input's size.
NEED_SMALL_INPUTS = """
    outer kron diag block_diag cartesian_prod combinations cdist cov corrcoef meshgrid addr inner isin
    tensordot einsum nn.functional.pdist split unbind hsplit vsplit tensor_split unsafe_split gradient
    repeat_interleave index_fill index_select isclose nn.functional.linear nn.functional.bilinear
    nn.functional.embedding nn.functional.conv
"""
# Under vmap, torch itself computes these from other operators than it does alone.
RECOMPOSED_BY_VMAP = {
    "addmm",
    "addbmm",
    "linspace",
    "logspace",
    "native_batch_norm",
    "_native_batch_norm_legit",
    "nn.functional.batch_norm",
    "nn.functional.binary_cross_entropy_with_logits",
}


def is_among(info, *lists):
    """Whether an operator's name starts with a word in one of these lists."""
    return info.name.startswith(tuple(" ".join(lists).split()))


def samples(part, dtype, device):
    """Yields up to 8 small cases for each operator in this part of `op_db`."""
    pytest.importorskip("expecttest", reason="op_db needs the extra [test]")
    from torch.testing._internal.common_methods_invocations import op_db  # Slow to import.

    random.seed(0)
    np.random.seed(0)
    for info in op_db[part::PARTS]:
        if dtype in info.supported_dtypes(device) and not is_among(info, UNDETERMINED):
            cases = list(itertools.islice(info.sample_inputs_func(info, device, dtype, False), 40))
            for case in cases[:: len(cases) // 8 + 1]:
                if (
                    torch.is_tensor(case.input)
                    and case.input.layout == torch.strided
                    and case.input.numel() < 5000
                ):
                    yield info, case


def results(info, case, input):
    """Returns the dense tensors that a case gives with this input in place of its own."""
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, (case.args, case.kwargs))  # Some are written to.
    actual = tree_leaves(info.op(input, *args, **kwargs))
    return [leaf for leaf in actual if torch.is_tensor(leaf) and leaf.layout == torch.strided]


def with_gradient(info, case):
    """Returns a case's results, followed by its input's gradient if it has one."""
    torch.manual_seed(0)
    needs_grad = info.supports_autograd and case.input.is_floating_point()
    input = case.input.detach().requires_grad_(needs_grad)
    actual = results(info, case, input)
    if not (actual and actual[0].requires_grad and actual[0].is_floating_point()):
        return actual
    grad = (
        torch.arange(actual[0].numel(), device=input.device).view(actual[0].shape).cos().to(actual[0].dtype)
    )
    return [*actual, *torch.autograd.grad(actual[0], input, grad, allow_unused=True)]


def taken_by_torch(calls):
    """Yields those of the (name, call) pairs that plain torch runs, each with its results."""
    for name, call in calls:
        with contextlib.suppress(RuntimeError, ValueError, IndexError, AssertionError):
            yield name, call, call()


def unless_strict_refuses(call):
    """Returns a call's results, or None if `strict` refuses it. Any other error is a fault."""
    try:
        return call()
    except RuntimeError as error:
        if "does not vouch for" not in str(error):
            raise
        return None


def are_same(actual, expected):
    def comparable(tensor):
        return bits(
            torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor.resolve_neg()
        )

    return all(
        (comparable(one) == comparable(other)).all() for one, other in zip(actual, expected, strict=True)
    )


def with_extremes(case):
    """Returns the case with huge, tiny and special values in its input."""
    extremes = case.input.new_tensor([1e30, -0.0, 1e-40, -1e4, torch.inf, 1e4, torch.nan, -torch.inf])
    positions = torch.arange(case.input.numel(), device=extremes.device).view(case.input.shape)
    case = copy.copy(case)
    case.input = torch.where(positions % 11 == 3, extremes[positions // 11 % 8], case.input)
    return case


@pytest.mark.parametrize("part", range(PARTS))
def test_every_operator_keeps_its_meaning(device, part):
    cases = [
        sample for sample in samples(part, torch.float64, device) if not sample[1].kwargs.get("dropout_p")
    ]
    cases += [
        (info, with_extremes(case))
        for info, case in cases[::2]
        if case.input.is_floating_point()
        and not is_among(info, NEED_FINITE_INPUTS, WRONG_IN_TORCH_AT_EXTREMES)
    ]
    calls = [(f"{info.name} {case.summary()}", partial(with_gradient, info, case)) for info, case in cases]
    expected, wrong = list(taken_by_torch(calls)), []
    assert len(expected) > 0.95 * len(calls) > 500
    with redux.invariant():
        for name, call, reference in expected:
            try:
                torch.testing.assert_close(call(), reference, equal_nan=True, rtol=1e-5, atol=1e-5)
            except AssertionError as error:
                wrong.append(f"{name}: {str(error)[:200]}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.slow
def test_what_strict_allows_has_the_same_bits_in_a_batch(device, part):
    def alone_and_batched(info, case, input):
        call = partial(results, info, case)
        return call(input), torch.vmap(call)(torch.stack([input] * BATCH))

    calls = [
        (info.name, partial(alone_and_batched, info, case, input))
        for number, (info, case) in enumerate(samples(part, torch.float32, device))
        for input in [with_ties(case.input) if number % 3 == 0 else case.input]
    ]
    compared, differing = set(), set()
    for name, call, _ in taken_by_torch(calls):
        with redux.invariant(strict=True):
            actual = unless_strict_refuses(call)
        if actual:
            compared.add(name)
            if not are_same(*([tensor for tensor in side if not tensor.is_complex()] for side in actual)):
                differing.add(name)
    assert len(compared) > 80 and differing <= RECOMPOSED_BY_VMAP


def with_ties(tensor):
    return (tensor / 4).round() * 0.3 + 0.1 if tensor.is_floating_point() else tensor


def enlarged(case, dim):
    """Returns the case with its tensors, indices too, repeated along a dim until threads share the work."""
    size, times = case.input.shape[dim], LARGE // case.input.numel() + 1

    def repeated(tensor):
        if tensor.layout != torch.strided or not tensor.dim() or tensor.shape[dim] > size:
            return tensor
        tensor = tensor.repeat([times if axis == dim % tensor.dim() else 1 for axis in range(tensor.dim())])
        return tensor * torch.randint_like(tensor, 1, 50) / 49 if tensor.is_floating_point() else tensor

    case = copy.copy(case)
    case.input, case.args, case.kwargs = tree_map_only(
        torch.Tensor, repeated, (case.input, case.args, case.kwargs)
    )
    return case


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.slow
def test_what_strict_allows_has_the_same_bits_on_every_run_and_any_threads(device, part):
    largest = {}
    for info, case in sorted(
        samples(part, torch.float32, device), key=lambda sample: sample[1].input.numel()
    ):
        if (
            case.input.dim()
            and case.input.numel()
            and not is_among(info, NEED_FINITE_INPUTS, NEED_SMALL_INPUTS)
        ):
            largest[info.full_name] = info, case
    compared, differing = set(), set()
    for (name, (info, case)), dim in itertools.product(largest.items(), (0, -1)):
        with redux.invariant(strict=True):
            if not any(actual for *_, actual in taken_by_torch([(name, partial(with_gradient, info, case))])):
                continue  # `strict` refuses it. The test above checks that this is the only reason.
        for _, call, _ in taken_by_torch([(name, partial(with_gradient, info, enlarged(case, dim)))]):
            runs = []
            for count in (1, 3, 7, 7):
                with redux.invariant(strict=True), threads(count):
                    runs.append(unless_strict_refuses(call))
            if runs[0]:
                compared.add(name)
                if not all(
                    are_same(filter(torch.is_tensor, run), filter(torch.is_tensor, runs[0])) for run in runs
                ):
                    differing.add(name)
    assert len(compared) > 70 and not differing


def pointwise_operators():
    """Yields the operators that torch tags as pointwise, and the backward operators that are like them."""
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::") and "polynomial" not in name:
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            is_pointwise_backward = packet.endswith("_backward") and status_of(operator) is Status.INVARIANT
            is_pointwise_backward &= "pool" not in packet and "slice" not in packet and "select" not in packet
            if (
                torch.Tag.pointwise in operator.tags or is_pointwise_backward
            ) and not operator._schema.is_mutable:
                yield operator


def pointwise_call(operator, dtype, signed):
    """Returns `call(pick)`, which gives the operator's bits on what `pick` takes of each input."""
    numbers = {"number": 1.7, "float": 0.7, "int": 0, "bool": False}
    arguments = {}
    for parameter in operator._schema.arguments:
        kind = str(parameter.type)
        if kind == "Tensor":
            arguments[parameter.name] = (torch.rand(1024) * 4 - 2 if signed else torch.rand(1024)).to(dtype)
        elif parameter.name == "approximate":
            arguments[parameter.name] = "tanh" if signed else "none"
        elif kind in numbers or not parameter.has_default_value():
            arguments[parameter.name] = numbers.get(kind)

    def call(pick):
        result = operator(
            **{name: pick(value) if torch.is_tensor(value) else value for name, value in arguments.items()}
        )
        return bits(tree_leaves(result)[0].double())

    return call


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_no_elementwise_operator_depends_on_an_elements_position(dtype):
    def position_dependent_operators():
        for operator, signed in itertools.product(pointwise_operators(), (False, True)):
            call = pointwise_call(operator, dtype, signed)
            try:
                contiguous, strided = call(lambda x: x), call(lambda x: x.repeat_interleave(2)[::2])
                if contiguous.shape != (1024,):
                    continue
                short = torch.cat(
                    [call(lambda x, start=start: x[start : start + 31]) for start in range(0, 310, 31)]
                )
            except (RuntimeError, TypeError, AttributeError, IndexError):
                continue  # It takes no such arguments.
            if not (torch.equal(contiguous, strided) and torch.equal(contiguous[:310], short)):
                yield operator.name()

    assert any(position_dependent_operators())
    with redux.invariant():
        assert set(position_dependent_operators()) == set()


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


def test_in_place_and_out_forms_are_covered():
    names = {kernel.operator.name().removeprefix("aten::") for kernel in cover_kernels(in_override=False)}
    reference = "addmm_ addmm.out mm.out cumsum_ index_add_ scatter_add.out _index_put_impl_ index_copy_"
    assert set(reference.split()) <= names
