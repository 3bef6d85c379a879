"""Calls whose result torch leaves to a race, a tie, or a thread's share of a loop."""

import numpy as np
import pytest
import torch
from support import assert_same_bits, name_of, threads

import torch_reduce_ops as redux

ENTRIES, TARGET_SIZE = 100_000, 7


def assigned(target, index, values):
    target[index] = values
    return target


WRITES = {
    "subscript": assigned,
    "negative subscript": lambda target, index, values: assigned(target, index - TARGET_SIZE, values),
    "two subscripts": lambda target, index, values: assigned(target[None], (index * 0, index), values)[0],
    "subscript of two dims": lambda target, index, values: assigned(
        target, index.view(100, -1), values.view(100, -1)
    ),
    "index_put": lambda target, index, values: target.index_put((index,), values),
    "scatter": lambda target, index, values: target.scatter(0, index, values),
    "scatter_": lambda target, index, values: target.scatter_(0, index, values),
    "index_copy": lambda target, index, values: target.index_copy(0, index, values),
    "index_copy, out": lambda target, index, values: torch.index_copy(
        target, 0, index, values, out=target.clone()
    ),
    "put_": lambda target, index, values: target.put_(index, values),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.complex64], ids=name_of)
@pytest.mark.parametrize("name", WRITES)
def test_the_last_write_to_a_repeated_index_wins(device, name, dtype):
    index, values = torch.randint(TARGET_SIZE - 1, (ENTRIES,)), torch.arange(ENTRIES).to(dtype)
    expected = np.zeros(TARGET_SIZE, values.numpy().dtype)
    expected[index.numpy()] = values.numpy()  # NumPy promises that the last one wins.
    with redux.invariant(strict=True), threads(4):
        for _ in range(5):
            actual = WRITES[name](
                torch.zeros(TARGET_SIZE, dtype=dtype, device=device), index.to(device), values.to(device)
            )
            assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("name", ["index_put", "index_put_", "put", "put_"])
def test_complex_values_are_added_in_order(device, name):
    index = torch.randint(TARGET_SIZE, (ENTRIES,), device=device)
    target, values = (
        torch.randn(size, dtype=torch.complex64, device=device) for size in (TARGET_SIZE, ENTRIES)
    )

    def added(target, values):
        return getattr(target.clone(), name)((index,) if "index" in name else index, values, accumulate=True)

    with redux.invariant(strict=True):
        actual = added(target, values)
        assert_same_bits(actual.real, added(target.real, values.real))
        assert_same_bits(actual.imag, added(target.imag, values.imag))
    torch.testing.assert_close(actual.cdouble(), added(target.cdouble(), values.cdouble()), rtol=0, atol=1e-3)


def test_the_last_write_wins_in_compiled_code(device, fresh_compiler):
    def writes(*inputs):
        return [
            WRITES[name](inputs[0].clone(), *inputs[1:]) for name in ("subscript", "scatter", "index_copy")
        ]

    with torch.device(device):
        inputs = torch.zeros(TARGET_SIZE), torch.randint(TARGET_SIZE, (ENTRIES,)), torch.randn(ENTRIES)
    with redux.invariant(strict=True):
        for actual, expected in zip(
            torch.compile(writes, fullgraph=True)(*inputs), writes(*inputs), strict=True
        ):
            assert_same_bits(actual, expected)


HIDDEN_SUMS = {
    "integers summed as floats": lambda x: (x * 1e7).long().sum(0, dtype=torch.float32),
    "mean of a mask": lambda x: (x > 0).mean(0, dtype=torch.bfloat16),
    "_powsum": lambda x: torch.ops.aten.linalg__powsum(x, 2, [0]),
    "_powsum of cubes": lambda x: torch.ops.aten.linalg__powsum(x, 3, [0]),
    "_foreach_powsum": lambda x: torch.ops.aten._foreach_powsum([x], 2)[0],
}


@pytest.mark.parametrize("name", HIDDEN_SUMS)
def test_a_hidden_sum_is_the_same_on_any_threads_and_in_a_batch(device, name):
    call, x = HIDDEN_SUMS[name], torch.randn(300_001, 5, device=device)
    with redux.invariant(strict=True):
        with threads(1):
            expected = call(x[:, 0].clone())
        with threads(7):
            assert_same_bits(call(x[:, 0].clone()), expected)
            assert_same_bits(call(x[:, 0]), expected)
        if "foreach" not in name:
            assert_same_bits(call(x)[0], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=name_of)
def test_ranges_on_any_number_of_threads(dtype):
    def ranges():
        return torch.arange(0, 30000, 0.1, dtype=dtype), torch.linspace(0, 30000, 300_001, dtype=dtype)

    with redux.invariant(strict=True):
        with threads(1):
            expected = ranges()
        with threads(7):
            for actual, reference in zip(ranges(), expected, strict=True):
                assert_same_bits(actual, reference)
    torch.testing.assert_close(expected[0], (torch.arange(300_000).double() * 0.1).to(dtype))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("AdamW", {}),
        ("Adam", {"amsgrad": True, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ],
)
def test_a_fused_optimizer_updates_shards_as_it_does_the_whole(device, kind, options):
    weights, grads = torch.randn(3000, device=device), torch.randn(3, 3000, device=device)

    def trained(size, **fused):
        shards = [piece.clone() for piece in weights.split(size)]
        optimizer = getattr(torch.optim, kind)(shards, lr=0.1, **options, **fused)
        for grad in grads:
            for shard, part in zip(shards, grad.split(size), strict=True):
                shard.grad = part.clone()
            optimizer.step()
        return torch.cat(shards)

    with redux.invariant(strict=True):
        whole = trained(3000, fused=True)
        for size in (7, 101):
            assert_same_bits(trained(size, fused=True), whole)
    torch.testing.assert_close(whole, trained(3000))


SELECTIONS = {
    "median": lambda x: x.median(-1),
    "nanmedian": lambda x: x.nanmedian(-1),
    "kthvalue": lambda x: x.kthvalue(40),
    "mode": lambda x: x.mode(),
    "topk": lambda x: x.topk(16),
    "topk, unsorted": lambda x: x.topk(64, sorted=False),
    "sort": lambda x: x.sort(),
    "max": lambda x: x.max(-1),
    "cummax": lambda x: x.cummax(-1),
}


@pytest.mark.parametrize("length", [100, 1024, 50_000])
@pytest.mark.parametrize("name", SELECTIONS)
def test_ties_are_broken_alike_alone_in_a_batch_and_on_every_run(device, name, length):
    rows = 600 if length < 2000 else 50 if device == "cuda" else 3
    x = torch.randint(5, (rows, length), device=device).float()
    with redux.invariant(strict=True):
        alone = SELECTIONS[name](x[0])
        assert x[0][alone.indices].equal(alone.values)
        for count in (2, 2, 17, rows):
            assert_same_bits(SELECTIONS[name](x[:count]).indices[0], alone.indices, f"in a batch of {count}")


def test_the_sign_of_an_extreme_zero_does_not_depend_on_the_layout(device):
    x = torch.zeros(300, 1000, device=device).copysign(torch.randn(300, 1000, device=device))
    with redux.invariant(strict=True):
        for extreme in (torch.amax, torch.amin):
            assert_same_bits(extreme(x, 1), extreme(x.T.contiguous(), 0))


@pytest.mark.parametrize("kind", [torch.nn.GRUCell, torch.nn.LSTMCell, torch.nn.ELU, torch.nn.Softplus])
def test_a_small_module_and_its_gradient_are_the_same_in_a_batch(device, kind):
    module = (kind(33, 33) if "Cell" in kind.__name__ else kind()).to(device)
    x = torch.randn(301, 33, device=device, requires_grad=True)

    def first_row(count):
        result = module(x[:count])
        result = result[0] if isinstance(result, tuple) else result
        return torch.cat([result[0], torch.autograd.grad(result, x, result.detach())[0][0]])

    expected = first_row(1)
    with redux.invariant(strict=True):
        assert_same_bits(first_row(301), first_row(1))
        torch.testing.assert_close(first_row(1), expected)


@pytest.mark.parametrize("largest", [True, False])
def test_padding_does_not_change_which_ties_a_long_topk_takes(device, largest):
    scores, hidden = torch.randint(3, (7, 90), device=device).float(), -torch.inf if largest else torch.inf
    expected = scores.sort(descending=largest, stable=True).indices[:, :40].sort().values
    with redux.invariant(strict=True):
        for left, right in (0, 0), (13, 0), (0, 3000):
            padded = torch.nn.functional.pad(scores, (left, right), value=hidden)
            assert torch.equal(padded.topk(40, largest=largest).indices.sort().values - left, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=name_of)
def test_a_complex_rotation_is_the_same_at_every_position(device, dtype):
    x, angles = (
        torch.randn(2, 50, 3, 2, device=device, dtype=dtype),
        torch.randn(50, 3, device=device, dtype=dtype),
    )

    def rotate(x, angles):
        return torch.view_as_real(torch.view_as_complex(x) * torch.polar(torch.ones_like(angles), angles))

    with redux.invariant(strict=True):
        whole = rotate(x, angles)
        assert torch.equal(whole, torch.stack([rotate(x[:, row], angles[row]) for row in range(50)], 1))
        assert torch.equal(whole[0], rotate(x[0], angles))
    torch.testing.assert_close(whole, rotate(x, angles))
