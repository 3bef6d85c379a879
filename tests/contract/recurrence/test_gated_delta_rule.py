"""Linear attention has the oracle's bits however a sequence is cut, batched, packed or padded."""

import itertools
import math

import fuzz
import oracle
import pytest
import torch
from support import assert_all_same_bits, assert_same_bits, name_of, peak_bytes, run_python, threads

import torch_reduce_ops as redux

OP = "gated_delta_rule"
each_rule = pytest.mark.parametrize("rule", ["delta", "per channel", "mamba"])


def inputs(rule, batch=2, tokens=5, rows=12, columns=5, dtype=torch.float32, heads=(1, 2), memory=10):
    """Returns query, key, value, g and perhaps beta. The state forgets over about `memory` tokens."""
    query, key = torch.nn.functional.normalize(torch.randn(2, batch, tokens, heads[0], rows), dim=-1).to(
        dtype
    )
    per_head = batch, tokens, heads[1]
    g = -torch.rand(*per_head, *[rows] * (rule == "per channel")) * 2 / memory
    return [
        query,
        key,
        torch.randn(*per_head, columns).to(dtype),
        g,
        *[torch.rand(per_head).to(dtype)] * (rule != "mamba"),
    ]


def state_for(tensors, sequences=None):
    batch, _, heads, columns = tensors[2].shape
    return torch.randn(sequences or batch, heads, tensors[0].shape[3], columns, device=tensors[0].device)


def on(device, tensors):
    return [tensor.to(device) for tensor in tensors]


def cut(tensors, start, end):
    return [tensor[:, start:end] for tensor in tensors]


def formula(query, key, value, g, beta=None, initial_state=None):
    query, key = (tensor.repeat_interleave(value.shape[2] // key.shape[2], 2) for tensor in (query, key))
    state, outputs = initial_state, []
    decays = (g if g.dim() == 4 else g[..., None]).exp()
    strengths = itertools.repeat(None) if beta is None else beta.unbind(1)
    for q, k, v, decay, strength in zip(
        *(x.unbind(1) for x in (query, key, value, decays)), strengths, strict=False
    ):
        state = state * decay[..., None]
        update = v if beta is None else (v - (k[..., None] * state).sum(-2)) * strength[..., None]
        state = state + k[..., None] * update[..., None, :]
        outputs.append((q[..., None] * state).sum(-2))
    return torch.stack(outputs, 1) * key.shape[3] ** -0.5, state


def with_gradients(function, tensors, state, grads, **options):
    """Returns both results, and then the gradients of the tensors and of the initial state."""
    leaves = [tensor.detach().requires_grad_() for tensor in (*tensors, state)]
    results = function(*leaves[:-1], initial_state=leaves[-1], **options)
    grads = [grad.to(result) for grad, result in zip(grads, results, strict=True)]
    return [*(result.detach() for result in results), *torch.autograd.grad(results, leaves, grads)]


def grads_for(tensors, state):
    return torch.randn_like(tensors[2]), torch.randn_like(state)


def is_quick(target):
    return target.fast or (target.backend, target.device) == ("triton", "cuda")


@each_rule
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=name_of)
def test_the_oracles_bits(target, rule, dtype):
    prefills = [(37, 64, 40), (20, 128, 128), (9, 256, 3), (17, 97, 33)]
    steps = [(1, 128, 40), (2, 64, 32), (4, 250, 3), (3, 12, 5)]
    for tokens, rows, columns in prefills + steps if target.fast else steps[-1:]:
        tensors = inputs(rule, 2, tokens, rows, columns, dtype)
        for options in ({}, {"initial_state": state_for(tensors), "scale": 0.3}):
            fuzz.check_call(fuzz.Call(OP, tensors, options, None), [target])


@each_rule
def test_cut_at_any_token(target, rule):
    target.require(OP)
    length = 300 if is_quick(target) else 4
    tensors = on(target.device, inputs(rule, 1, length, 64 if target.fast else 12, dtype=torch.bfloat16))
    output, final_state = redux.gated_delta_rule(*tensors)
    stepped = None
    for end in range(length + 1):
        first, state = redux.gated_delta_rule(*cut(tensors, 0, end))
        rest, last_state = redux.gated_delta_rule(*cut(tensors, end, None), initial_state=state)
        assert_all_same_bits(
            (torch.cat([first, rest], 1), last_state), (output, final_state), f"cut at {end}"
        )
        step, stepped = redux.gated_delta_rule(*cut(tensors, end, end + 1), initial_state=stepped)
        assert_same_bits(step, output[:, end : end + 1], f"step {end}")


@each_rule
def test_a_sequence_and_its_gradients_in_a_batch_and_packed(target, rule):
    target.require(OP)
    lengths = [3, 0, 700, 1, 16, 17] if is_quick(target) else [2, 0, 3]
    tensors = on(target.device, inputs(rule, 1, sum(lengths) + 2, 64 if target.fast else 4))
    states, offsets = state_for(tensors, len(lengths)), torch.tensor([1, *lengths]).cumsum(0)
    grad, state_grads = grads_for(tensors, states)
    packed = with_gradients(
        redux.gated_delta_rule, tensors, states, (grad, state_grads), cu_seqlens=offsets.to(grad.device)
    )
    output, final_states, *gradients, initial_grads = packed
    assert not any(tensor[:, [0, -1]].any() for tensor in (output, *gradients))  # These are in no sequence.
    for number, (start, end) in enumerate(itertools.pairwise(offsets.tolist())):
        own = slice(number, number + 1)
        expected = [output[:, start:end], final_states[own], *cut(gradients, start, end), initial_grads[own]]
        for count in (1, 2, 17, 257) if is_quick(target) and end - start < 20 else (1,):

            def batch_of(tensor, count=count):
                return torch.cat([torch.zeros_like(tensor)] * (count - 1) + [tensor])

            grads = batch_of(grad[:, start:end]), batch_of(state_grads[own])
            actual = with_gradients(
                redux.gated_delta_rule, map(batch_of, cut(tensors, start, end)), batch_of(states[own]), grads
            )
            assert_all_same_bits(
                [tensor[-1:] for tensor in actual], expected, f"sequence {number} among {count}"
            )


@each_rule
def test_padding_and_a_decay_to_zero(target, rule):
    """A token whose update is zero and whose g is 0 changes nothing. A g of -inf starts a new sequence."""
    target.require(OP)
    tensors = on(target.device, inputs(rule, 1, 7))
    expected, _ = redux.gated_delta_rule(*cut(tensors, 3, None))
    padded = [tensor.clone() for tensor in tensors]
    padded[2][:, :3], tensors[3][:, 3] = 0, -math.inf
    assert_same_bits(redux.gated_delta_rule(*padded)[0][:, 3:], expected)
    assert_same_bits(redux.gated_delta_rule(*tensors)[0][:, 3:], expected)


@each_rule
def test_special_values(target, rule):
    for position, special, token in itertools.product(
        range(4), (math.nan, math.inf, -math.inf, 1e-42, 1e4), (0, 2)
    ):
        if target.fast or (special == math.inf and token):
            tensors = inputs(rule, 1, 3)
            tensors[position][0, token, 0] = special
            fuzz.check_call(fuzz.Call(OP, tensors, {}, None), [target])


@each_rule
def test_the_gradients_are_the_same_on_every_backend_and_any_threads(target, rule):
    target.require(OP)
    for rows, columns in [(128, 64), (64, 128), (40, 70), (16, 1)] if target.fast else [(12, 5)]:
        tensors = inputs(rule, 1, 67 if target.fast else 3, rows, columns, torch.bfloat16)
        state = state_for(tensors)
        grads = grads_for(tensors, state)
        with redux.use_backend("reference"):
            expected = with_gradients(redux.gated_delta_rule, tensors, state, grads)
        with threads(3), redux.use_backend(target.backend):
            actual = with_gradients(
                redux.gated_delta_rule, on(target.device, tensors), state.to(target.device), grads
            )
        assert_all_same_bits(actual, expected)


@each_rule
@pytest.mark.parametrize(
    ("tokens", "memory"), [(70, 0.1), (300, 10), pytest.param(32768, 3000, marks=pytest.mark.slow)]
)
def test_results_and_gradients_are_close_to_float64(device, rule, tokens, memory):
    if tokens > 300 and (rule != "delta" or device == "cpu"):
        pytest.skip("the formula takes most of a minute, and every device has the same bits")
    tensors = inputs(rule, 1, tokens, 16, 8, memory=memory)
    state = state_for(tensors)
    grads = grads_for(tensors, state)
    exact = with_gradients(formula, [tensor.double() for tensor in tensors], state.double(), grads)
    actual = with_gradients(redux.gated_delta_rule, on(device, tensors), state.to(device), grads)
    for number, (got, wanted) in enumerate(zip(actual, exact, strict=True)):
        assert (got.cpu() - wanted).norm() <= 1e-4 * wanted.norm() + 1e-9, number


def test_the_oracle_has_the_formulas_values():
    for rule in ("delta", "per channel", "mamba"):
        tensors = inputs(rule)
        state, tensors[3] = state_for(tensors), tensors[3] + 0.1  # Some of g is now positive.
        torch.testing.assert_close(
            oracle.expected(OP, *tensors, initial_state=state), formula(*tensors, initial_state=state)
        )


def test_the_backward_stores_no_states(device):
    tensors = on(device, inputs("delta", 1, 2048, 128, 128, heads=(2, 2)))
    state = state_for(tensors)
    grads = grads_for(tensors, state)
    assert (
        peak_bytes(lambda: with_gradients(redux.gated_delta_rule, tensors, state, grads), device)
        < 10 * tensors[2].nbytes
    )


def test_vmap_is_a_loop_and_other_derivatives_raise():
    samples = [inputs("delta") for _ in range(3)]
    stacked = [torch.stack(tensors) for tensors in zip(*samples, strict=True)]
    loop = [redux.gated_delta_rule(samples[0][0], *tensors[1:]) for tensors in samples]
    actual = torch.vmap(redux.gated_delta_rule, (None, 0, 0, 0, 0))(samples[0][0], *stacked[1:])
    assert_all_same_bits(actual, [torch.stack(results) for results in zip(*loop, strict=True)])

    query, *others = samples[0]
    output = redux.gated_delta_rule(query.requires_grad_(), *others)[0]
    (gradient,) = torch.autograd.grad(output, query, output, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.sum().backward()
    with pytest.raises(NotImplementedError, match="no forward-mode"):
        torch.func.jvp(lambda query: redux.gated_delta_rule(query, *others), (query,), (query,))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": torch.ones(1, 5, 12)}, RuntimeError, "must have the dims"),
        ({"key": torch.ones(1, 5, 1, 11)}, RuntimeError, "key must have the shape"),
        (
            {"query": torch.ones(1, 5, 3, 12), "key": torch.ones(1, 5, 3, 12)},
            RuntimeError,
            "a multiple of its heads",
        ),
        ({"value": torch.ones(1, 4, 2, 5)}, RuntimeError, "value must have the shape"),
        ({"g": torch.ones(1, 5, 2, 5)}, RuntimeError, "g must have the shape"),
        ({"beta": torch.ones(1, 5, 1)}, RuntimeError, "beta must have the shape"),
        ({"g": torch.ones(1, 5, 2).double()}, TypeError, "g of dtype float64"),
        ({"initial_state": torch.ones(1, 2, 5, 12)}, RuntimeError, "initial_state must have the shape"),
        ({"initial_state": torch.ones(1, 2, 12, 5).half()}, TypeError, "initial_state of dtype float16"),
        ({"scale": math.nan}, ValueError, "scale must be finite"),
        ({"cu_seqlens": torch.tensor([0.0, 5.0])}, TypeError, "cu_seqlens of dtype"),
        ({"cu_seqlens": torch.tensor([[0, 5]])}, RuntimeError, "must be a vector"),
        ({"cu_seqlens": torch.tensor([0, 3, 2])}, RuntimeError, "must not decrease"),
        ({"cu_seqlens": torch.tensor([0, 3, 6])}, IndexError, "has 5 tokens"),
        ({"cu_seqlens": torch.tensor([-1, 3, 5])}, IndexError, "runs from -1"),
    ],
)
def test_bad_input(change, error, message):
    arguments = dict(zip(("query", "key", "value", "g", "beta"), inputs("delta", 1), strict=True))
    for _ in range(2):  # After this, C++ takes a call with three offsets.
        redux.gated_delta_rule(**arguments, cu_seqlens=torch.tensor([0, 3, 5]))
    with pytest.raises(error, match=message):
        redux.gated_delta_rule(**arguments | change)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_bad_offsets_trip_an_assertion_on_a_gpu(backend):
    script = """
        import torch, torch_reduce_ops as redux
        x, g = torch.ones(1, 5, 1, 8, device="cuda"), torch.zeros(1, 5, 1, device="cuda")
        redux.gated_delta_rule(x, x, x, g, cu_seqlens=torch.tensor([0, 3, 900], device="cuda"))[0].cpu()
    """
    done = run_python(script=script, check=False, REDUX_BACKEND=backend)
    assert done.returncode and "offsets decrease, or leave the input" in done.stdout + done.stderr


@pytest.mark.gpu
@pytest.mark.huge
def test_over_two_billion_elements_and_65535_sequences():
    one = on("cuda", inputs("delta", 1, 250, 64, 64, torch.bfloat16))
    batch = [tensor.expand(70_000, *tensor.shape[1:]) for tensor in one]
    batch[2] = batch[2].contiguous()
    assert_all_same_bits(
        [result[-1:] for result in redux.gated_delta_rule(*batch)], redux.gated_delta_rule(*one)
    )
