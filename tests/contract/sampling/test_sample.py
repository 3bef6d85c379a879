import math

import numpy as np
import oracle.sampling
import pytest
import torch
from support import FLOATS, assert_same_bits, name_of, run_python

import torch_reduce_ops as redux


def counters(device, *shape):
    return [torch.randint(-(2**63), 2**63 - 1, shape, device=device) for _ in range(2)]


def test_the_oracles_generator_is_philox():
    """These are known answers from Random123, by D. E. Shaw Research."""
    assert oracle.sampling.philox([0] * 4, [0] * 2) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    assert oracle.sampling.philox([2**32 - 1] * 4, [2**32 - 1] * 2) == (
        0x408F276D,
        0x41C83B0E,
        0xA20BC7C6,
        0x6D5451FD,
    )


def test_the_noise_is_close_to_that_in_float64():
    words = np.concatenate([np.arange(5000), np.geomspace(5000, 0.99 * 2**32, 200_000)]).astype(np.uint32)
    exact = -np.log(-np.log1p(-(words + 0.5) / 2**32))
    assert np.abs(oracle.sampling.gumbel_of_words(words) - exact).max() < 3e-6
    assert np.isfinite(oracle.sampling.gumbel_of_words(np.uint32([2**32 - 1]))).all()


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_the_oracles_draws(target, dtype):
    widths = [*range(1, 301), 511, 512, 513, 4095, 4096, 4097, 50257]
    for width in (3, 257, 4099) if target.interpreted else widths[:: 1 if dtype == torch.float32 else 17]:
        logits = torch.randn(3, width).to(target.device, dtype)
        target.check("sample", logits, *counters(target.device, 3), temperature=0.7)


def test_every_bit_of_the_noise_is_the_oracles(target):
    """The logits cancel the oracle's noise, so a draw is 0 only if no noise is too large by even one bit.

    Without the first logits, a draw moves to the first that is left, unless that one's noise is too small.
    """
    rows = 4 if target.interpreted else 1000
    seeds, positions = counters(target.device, rows)
    logits = -torch.from_numpy(oracle.sampling.gumbel(seeds, positions, rows + 300))
    logits[torch.ones_like(logits, dtype=torch.bool).tril(-1)] = -math.inf
    drawn = target.run("sample", logits.to(target.device), seeds, positions)
    assert_same_bits(drawn, torch.arange(rows))


@pytest.mark.parametrize("varying", ["seeds", "positions"])
@pytest.mark.parametrize("temperature", [0.5, 1.0, 3.0])
def test_the_distribution_is_the_softmax(device, temperature, varying):
    draws, logits = 200_000, torch.randn(50, device=device)
    logits[::7] = -math.inf
    given = dict.fromkeys(("seeds", "positions"), torch.zeros(draws, dtype=torch.int64, device=device))
    given[varying] = torch.arange(draws, device=device)
    counts = redux.sample(logits.expand(draws, -1), **given, temperature=temperature).bincount(minlength=50)
    expected = (logits.double() / temperature).softmax(0) * draws
    assert not counts[::7].any()
    # With 41 degrees of freedom, chi-squared is over 100 once in a million runs.
    assert ((counts - expected) ** 2 / expected).nansum() < 100


@pytest.mark.parametrize("rows", [1, 2, 15, 16, 17, 255, 256, 257, 5000, 70_000])
def test_a_draw_does_not_depend_on_the_batch(device, rows):
    inputs = torch.randn(rows, 70, device=device), *counters(device, rows)
    assert_same_bits(redux.sample(*inputs)[-1], redux.sample(*(each[-1].cpu() for each in inputs)))


def test_layouts(target):
    logits, (seeds, positions) = torch.randn(3, 2, 41, device=target.device), counters(target.device, 2, 6)
    for view in (logits, logits[..., 1:], logits[..., ::2], logits[:1, :1].expand(3, 2, 41)):
        target.check("sample", view, seeds[:, ::2].T, positions[0, 1].expand(3, 2))
    target.check("sample", logits[:, -1], seeds[1, 1::2], positions[0, 3:])
    assert redux.sample(logits[:0, 0], seeds[0, :0], positions[0, :0]).shape == (0,)


def test_extreme_logits_and_a_temperature_of_zero(target):
    logits = torch.tensor([[-1e4, 1e4, 1e4 - 50], [-math.inf, -math.inf, -3e38], [1e-45, 2.0, 2.0]])
    logits = logits.to(target.device)
    assert target.check("sample", logits, *counters(target.device, 3))[:2].tolist() == [1, 2]
    assert target.run("sample", logits, *counters(target.device, 3), temperature=0.0).tolist() == [1, 2, 1]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("place", [0, 511, 512, 599, slice(None)], ids=str)
def test_a_row_that_is_no_distribution_raises(backend, place):
    for value in [-math.inf] if isinstance(place, slice) else [math.nan, math.inf]:
        logits = torch.randn(3, 600)
        logits[1, place] = value
        with redux.use_backend(backend), pytest.raises(RuntimeError, match=r"NaN or \+inf, or only -inf"):
            redux.sample(logits, *counters("cpu", 3))


@pytest.mark.gpu
def test_a_row_that_is_no_distribution_trips_an_assertion():
    script = """
        import torch, torch_reduce_ops as redux
        logits, zeros = torch.randn(3, 600, device="cuda"), torch.zeros(3, dtype=torch.int64, device="cuda")
        logits[1, 300] = torch.nan
        redux.sample(logits, zeros, zeros).tolist()
    """
    done = run_python(script=script, check=False)
    assert done.returncode and "a row of logits holds NaN" in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": torch.zeros(2, 0)}, RuntimeError, "a row needs 1 to"),
        ({"logits": torch.zeros(())}, RuntimeError, "a row needs 1 to"),
        ({"logits": torch.zeros(()).expand(2, 2**31)}, RuntimeError, "a row needs 1 to"),
        ({"logits": torch.zeros(2, 3, dtype=torch.int64)}, TypeError, "int64"),
        ({"seeds": torch.arange(3)}, RuntimeError, "seeds needs one entry for each row"),
        ({"seeds": 7}, TypeError, "seeds must be a tensor"),
        ({"positions": torch.zeros(2)}, TypeError, "positions must be int64"),
        *(({"temperature": bad}, ValueError, "temperature") for bad in (-1.0, math.nan, math.inf)),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        redux.sample(
            **{"logits": torch.zeros(2, 3), "seeds": torch.arange(2), "positions": torch.arange(2), **change}
        )


def test_transforms(device, fresh_compiler):
    logits, (seeds, positions) = (
        torch.randn(4, 3, 90, device=device, requires_grad=True),
        counters(device, 4, 3),
    )
    state, expected = torch.get_rng_state(), redux.sample(logits, seeds, positions[:1].expand(4, 3))
    assert torch.equal(state, torch.get_rng_state())
    assert_same_bits(torch.vmap(redux.sample, (0, 0, None))(logits, seeds, positions[0]), expected)
    torch.library.opcheck(torch.ops.redux.sample.default, (logits.transpose(0, 1), seeds.T, positions.T))
    compiled = torch.compile(redux.sample, fullgraph=True, dynamic=True, backend="aot_eager")
    for temperature in 0.7, 1.3:
        actual = compiled(logits, seeds, positions, temperature=temperature)
        assert_same_bits(actual, redux.sample(logits, seeds, positions, temperature=temperature))


@pytest.mark.gpu
def test_a_graph_replays_with_new_positions():
    logits, (seeds, positions) = torch.randn(5, 5000, device="cuda"), counters("cuda", 5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        drawn = redux.sample(logits, seeds, positions)
    for _ in range(3):
        positions += 1
        graph.replay()
        assert_same_bits(drawn, oracle.expected("sample", logits, seeds, positions))
