"""A program is never worse off under `invariant`: it gets torch's values, dtypes, strides and freedoms."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from support import name_of, peak_bytes
from torch import nn
from torch.nn.attention.bias import causal_lower_right
from torch.utils.flop_counter import FlopCounterMode

import torch_reduce_ops as redux

f16, bf16, f64 = torch.float16, torch.bfloat16, torch.float64


def full(shape, value, dtype=None):
    return torch.full(shape, value, dtype=dtype)


def scaled_gradient(loss, x):
    x.requires_grad_()
    return torch.autograd.grad(loss(x).float().sum() * 1024, x)[0].flatten()[0]


def zeros_as_index(count):
    return torch.zeros(count, dtype=torch.int64)


RIGHT_VALUES = {
    "std, large mean": (lambda: (torch.randn(10**7) + 1e6).std(), 1),
    "var_mean, large mean": (lambda: torch.var_mean(torch.randn(10**7) + 1e6)[1] - 999_999, 1),
    "std, constant": (lambda: full((7, 2), 0.7).std(0), 0),
    "layer_norm, constant": (lambda: F.layer_norm(full((2, 768), 12345.678), [768]), 0),
    "group_norm, constant": (lambda: F.group_norm(full((2, 768), 12345.678), 2), 0),
    "std, huge": (lambda: torch.tensor([1e20, 2e20, 3e20]).std(), 1e20),
    "std, tiny": (lambda: torch.tensor([1e-25, 2e-25, 3e-25]).std(), 1e-25),
    "softmax, denormal": (lambda: torch.tensor([0.0, -90]).softmax(0).log()[1], -90),
    "baddbmm": (
        lambda: full((1, 1, 1), -6e4, f16).baddbmm(full((1, 1, 2), 200, f16), full((1, 2, 1), 200, f16)),
        2e4,
    ),
    "addbmm": (
        lambda: full((1, 1), -6e4, f16).addbmm(full((2, 1, 1), 200, f16), full((2, 1, 1), 200, f16)),
        2e4,
    ),
    "addmm": (
        lambda: full((1, 1), 256, bf16).addmm(
            torch.tensor([[256, 1]]).to(bf16), full((2, 1), 1, bf16), alpha=-1
        ),
        -1,
    ),
    "addmv": (
        lambda: full((1,), 256, bf16).addmv(torch.tensor([[256, 1]]).to(bf16), full((2,), 1, bf16), alpha=-1),
        -1,
    ),
    "addmm, alpha=0": (
        lambda: full((2, 2), 3.0).addmm(full((2, 2), torch.nan), torch.ones(2, 2), alpha=0),
        3,
    ),
    "index_add, alpha": (
        lambda: full((1,), -6e4, f16).index_add(0, zeros_as_index(1), full((1,), 4e4, f16), alpha=2),
        2e4,
    ),
    "gradient of nll_loss": (
        lambda: scaled_gradient(lambda x: F.nll_loss(x, zeros_as_index(70_000)), full((70_000, 2), 0, f16)),
        -1024 / 70_000,
    ),
    "gradient of cross_entropy": (
        lambda: scaled_gradient(
            lambda x: F.cross_entropy(x, zeros_as_index(70_000), full((2,), 1, f16)),
            full((70_000, 2), 0, f16),
        ),
        -512 / 70_000,
    ),
    "gradient of a scattered mean": (
        lambda: scaled_gradient(
            lambda x: x.new_zeros(1).scatter_reduce(0, zeros_as_index(70_000), x, "mean", include_self=False),
            full((70_000,), 1, f16),
        ),
        1024 / 70_000,
    ),
    "gradient of mean": (lambda: scaled_gradient(torch.mean, full((70_000,), 1, f16)), 1024 / 70_000),
    "label smoothing": (
        lambda: F.cross_entropy(full((1000, 100), 0, f16), zeros_as_index(1000), label_smoothing=0.1),
        4.605,
    ),
    "soft labels": (
        lambda: F.cross_entropy(full((20_000, 100), 0, f16), full((20_000, 100), 0.01, f16)),
        4.605,
    ),
}


@pytest.mark.parametrize("name", RIGHT_VALUES)
def test_extreme_inputs_give_the_right_value(device, name):
    call, right = RIGHT_VALUES[name]
    with torch.device(device), redux.invariant(strict=True):
        actual = call().double()
    torch.testing.assert_close(actual, torch.full_like(actual, right), rtol=2e-3, atol=0)


def transposed_heads(size=8, **options):
    return torch.randn(2, 5, 3, size, **options).transpose(1, 2)


def learned_mask():
    return torch.randn(2, 3, 5, 5, requires_grad=True)


def image():
    return torch.randn(2, 4, 3, 3, requires_grad=True)


attend = F.scaled_dot_product_attention
VALID_CALLS = {
    "floor_divide by a number": lambda: torch.tensor(300.0).bfloat16() // 100.2,
    "remainder by a number": lambda: torch.tensor(300.0).bfloat16() % 100.2,
    "logsumexp of integers": lambda: torch.tensor([1, 2]).logsumexp(0),
    "logsumexp of bools": lambda: torch.tensor([True, False]).logsumexp(0),
    "mean of a mask": lambda: (torch.randn(9) > 0).mean(dtype=torch.float32),
    "sum of integers as floats": lambda: torch.arange(9).sum(dtype=torch.float32),
    "softmax of integers as floats": lambda: torch.arange(9).softmax(0, torch.float32),
    "cumsum to complex": lambda: torch.randn(9).cumsum(0, dtype=torch.complex64),
    "cumsum to integers": lambda: (torch.randn(9) * 9).cumsum(0, dtype=torch.int32),
    "rms_norm with a float64 weight": lambda: F.rms_norm(torch.randn(3, 4), [4], torch.randn(4, dtype=f64)),
    "attention with a learned mask": lambda: attend(*(transposed_heads() for _ in "qkv"), learned_mask()),
    "attention with other values": lambda: attend(
        transposed_heads(), transposed_heads(), transposed_heads(4)
    ),
    "attention on transposed heads": lambda: attend(*(transposed_heads() for _ in "qkv")),
    "attention with dropout": lambda: attend(*(transposed_heads() for _ in "qkv"), dropout_p=1e-9),
    "attention with a causal bias": lambda: attend(
        transposed_heads()[:, :, 2:], transposed_heads(), transposed_heads(), causal_lower_right(3, 5)
    ),
    "group_norm, detached in place": lambda: F.group_norm(image(), 2).detach_(),
    "group_norm, channels last": lambda: F.group_norm(
        image().contiguous(memory_format=torch.channels_last), 2
    ),
    "layer_norm, transposed": lambda: F.layer_norm(image().mT, [3]),
    "softmax, transposed": lambda: image().mT.softmax(1),
    "cumsum, transposed": lambda: image().mT.cumsum(1),
    "linear, detached in place": lambda: F.linear(image(), torch.randn(5, 3)).detach_(),
    "index_put, two indices": lambda: image().index_put(
        (torch.tensor([0, 0]), torch.tensor([-1, 3])), torch.tensor(2.0), True
    ),
}


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("name", VALID_CALLS)
def test_what_torch_takes_gives_its_values_dtype_and_strides(device, name):
    actual = []
    for switch in (contextlib.nullcontext(), redux.invariant(strict=True)):
        torch.manual_seed(0)
        with torch.device(device), switch:
            actual.append(VALID_CALLS[name]())
    torch.testing.assert_close(actual[1], actual[0], check_stride=True)


def classes(x):
    return torch.arange(len(x), device=x.device) % x.shape[1]


# Each takes a tensor of 4 by 6 by 8, and a weight of 8 by 8.
SAVING_CALLS = {
    "cross_entropy": lambda x, w: F.cross_entropy(x[0], classes(x[0])),
    "log_softmax": lambda x, w: x.log_softmax(-1),
    "logsumexp": lambda x, w: x.logsumexp(-1),
    "std": lambda x, w: x.std(-1),
    "sum": lambda x, w: x.mean(-1),
    "rms_norm": lambda x, w: F.rms_norm(x, [8], w[0]),
    "rms_norm, transposed": lambda x, w: F.rms_norm(x.transpose(0, 1), [8], w[0]),
    "layer_norm": lambda x, w: F.layer_norm(x, [8], w[0]),
    "group_norm": lambda x, w: F.group_norm(x, 2),
    "group_norm, transposed": lambda x, w: F.group_norm(x.mT, 2),
    "linear": lambda x, w: F.linear(x, w),
    "linear, transposed": lambda x, w: F.linear(x.transpose(0, 1), w),
    "linear, frozen": lambda x, w: F.linear(x, w.detach()),
    "matmul, broadcast": lambda x, w: x[:, None] @ w.expand(2, 8, 8),
    "attention": lambda x, w: attend(x[None], x[None], x[None]),
    "attention of three dims": lambda x, w: attend(x, x, x),
    "attention with dropout": lambda x, w: attend(x[None], x[None], x[None], dropout_p=1e-12),
    "cumsum": lambda x, w: x.cumsum(-1),
    "index_add": lambda x, w: x.index_add(0, classes(x), x),
}


@pytest.mark.parametrize("dtype", [torch.float32, bf16], ids=name_of)
@pytest.mark.parametrize("name", SAVING_CALLS)
def test_what_torch_lets_a_program_edit_before_the_backward(device, name, dtype):
    leaves = [
        torch.randn(size, dtype=dtype, device=device, requires_grad=True) for size in ((4, 6, 8), (8, 8))
    ]

    def gradients(edit):
        x, weight = (leaf.clone() for leaf in leaves)
        result = SAVING_CALLS[name](x, weight)
        edit(x, weight, result)
        grad = torch.arange(result.numel(), device=device).view(result.shape).cos().to(dtype)
        return torch.autograd.grad(result, leaves, grad, allow_unused=True)

    for position in range(3):
        edits = [
            lambda *tensors, index=position: tensors[index].add_(1),
            lambda *tensors, index=position: tensors[index].data.mul_(2),
        ]
        try:
            gradients(edits[0])
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
            continue
        with redux.invariant(strict=True):
            for edit in edits:
                torch.testing.assert_close(gradients(edit), gradients(lambda *_: None), rtol=0, atol=0)


@pytest.mark.parametrize("base_wants_gradient", [False, True])
@pytest.mark.parametrize("reduce", ["amax", "mean", "prod"])
@pytest.mark.parametrize("method", ["scatter_reduce_", "index_reduce_"])
@pytest.mark.filterwarnings("ignore:index_reduce")
def test_a_write_to_a_view_has_torchs_gradients(device, method, reduce, base_wants_gradient):
    def gradients():
        base = torch.ones(2, 3, device=device, requires_grad=base_wants_gradient)
        values, view = torch.tensor([2.0, 3, 4], device=device, requires_grad=True), base.clone()[0]
        getattr(view, method)(0, torch.tensor([0, 0, 1], device=device), values, reduce).sum().backward()
        return base.grad, values.grad

    expected = gradients()
    with redux.invariant():
        torch.testing.assert_close(gradients(), expected)


@pytest.mark.parametrize(
    "write",
    [
        lambda x, index: x.scatter_reduce_(0, index, x[:2].clone(), "amax"),
        lambda x, index: x.index_add_(0, index, x[:2].clone()),
        lambda x, index: x.index_put_((index,), x[:2].clone(), accumulate=True),
        lambda x, index: torch.sum(x.repeat(2, 1), 0, out=x),
        lambda x, index: torch.linalg.vector_norm(x.repeat(2, 1), 3, 0, out=x),
        lambda x, index: torch.sum(index.repeat(2, 2), 0, out=x),
    ],
)
@pytest.mark.filterwarnings("ignore:.*does not vouch")
def test_a_write_to_a_saved_tensor_is_noticed(device, write):
    x, weight = torch.ones(4, device=device), torch.ones(4, device=device, requires_grad=True)
    with redux.invariant():
        for _ in range(2):
            loss = (x * weight).sum()
            write(x, torch.tensor([0, 0], device=device))
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_nested_tensors_in_a_transformer(device):
    with torch.device(device):
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
        x = torch.nested.nested_tensor([torch.randn(3, 16), torch.randn(7, 16)])
    expected = encoder(x)
    with redux.invariant(strict=True):
        actual = encoder(x)
    assert actual.is_nested
    torch.testing.assert_close(actual.unbind(), expected.unbind(), rtol=1e-4, atol=1e-4)


def test_flops_are_counted(device):
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 4, bias=False)).to(device)
    x = torch.randn(2, 3, 5, 8, device=device, requires_grad=True)

    def counted(call):
        with FlopCounterMode(display=False) as counter:
            call().sum().backward()
        return counter.get_total_flops()

    calls = [lambda: model(x), lambda: x @ x.mT, lambda: torch.baddbmm(x[0, 0, 0, 0], x[0], x[0].mT)]
    expected = [*map(counted, calls)]
    with redux.invariant(strict=True):
        assert [*map(counted, calls)] == expected and all(expected)
        assert counted(lambda: attend(x, x, x)) == 7 * 2 * (2 * 3 * 5 * 5 * 8)


def test_a_model_can_be_copied_inside(device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0).to(device)
    x = torch.randn(3, 2, 16, device=device)
    with redux.invariant(strict=True):
        duplicate = copy.deepcopy(layer)
    assert torch.equal(duplicate(x), layer(x))


@pytest.mark.parametrize(
    "add",
    [
        lambda x, index, values: x.index_add_(0, index, values),
        lambda x, index, values: x.scatter_add_(0, index, values),
        lambda x, index, values: x.index_put_((index,), values, accumulate=True),
        lambda x, index, values: x.view(2000, -1).index_put_((index, index), values, accumulate=True),
        lambda x, index, values: x.put_(index, values, accumulate=True),
    ],
    ids=["index_add_", "scatter_add_", "index_put_", "two indices", "put_"],
)
def test_a_scatter_does_not_touch_the_rest_of_its_target(device, add):
    x, index = torch.zeros(4_000_000, device=device), torch.tensor([5, 9, 5], device=device)
    values = torch.ones(3, device=device)
    with redux.invariant(strict=True):
        assert peak_bytes(lambda: add(x, index, values).new_empty(1), device) < x.nbytes / 100
    assert x[x != 0].tolist() == [2, 1]


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.float32], ids=str)
def test_a_python_number_as_an_operand_under_a_mode_or_a_compiler(dtype, fresh_compiler):
    def divide(x):
        return x // 2, x // 2.5, 7 // x, x // len(x), x.div(3, rounding_mode="trunc"), x % 3, x**2

    x = torch.arange(1, 40).to(dtype)
    compiled = torch.compile(divide, fullgraph=True, dynamic=True, backend="aot_eager")
    expected = divide(x)
    with redux.invariant(strict=True):
        torch.testing.assert_close(compiled(x), expected, rtol=0, atol=0)
        with FlopCounterMode(display=False):
            torch.testing.assert_close(divide(x), expected, rtol=0, atol=0)
