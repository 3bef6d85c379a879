"""Checks one call of attention on a backend, for the tests and the fuzzer.

Where there is an oracle, the bits must be its bits. 16-bit floats on a GPU have none. They must be close to
float64, and a query must give the same bits when it is decoded alone.
"""

import math

import oracle
import torch
from attention_cases import as_a_batch_of_one, packed_by_a_mask, part_of, visible_keys
from support import ATTENTION, assert_all_same_bits, replanning

import torch_reduce_ops as redux


def textbook_results(case):
    """Returns a case's result and log-sum-exp, from torch's plain operators, so autograd can follow it."""
    if case.op != ATTENTION:
        # The queries outside all sequences may hold NaN.
        case = case.with_inputs([case.inputs[0].nan_to_num(), *case.inputs[1:]])
        out, lse = textbook_results(packed_by_a_mask(case))
        return out[0].transpose(0, 1), lse[0]
    (query, key, value), option = case.args, case.options.get
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = query @ key.mT * (option("scale") or query.shape[-1] ** -0.5)
    if softcap := option("softcap"):
        scores = softcap * (scores / softcap).tanh()
    if option("attn_mask") is not None and option("attn_mask").is_floating_point():
        scores = scores + option("attn_mask")
    scores = scores.masked_fill(~visible_keys(case).to(query.device), -math.inf)
    sinks = option("sinks", query.new_full(query.shape[1:2], -math.inf))
    logits = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    is_empty = (logits == -math.inf).all(-1, keepdim=True)
    lse = logits.masked_fill(is_empty, 0).logsumexp(-1, keepdim=True)
    weights = (scores - lse).exp()
    if dropout_p := option("dropout_p"):
        case.restart_dropout()
        seeds = torch.randint(2**63 - 1, query.shape[:2], device=query.device)
        kept = torch.from_numpy(oracle.attention.kept_weights(seeds, *scores.shape[2:], dropout_p))
        weights = weights * kept.to(query.device) * (1 / (1 - dropout_p) if dropout_p < 1 else 0)
    return weights @ value, lse.masked_fill(is_empty, -math.inf).squeeze(-1)


def in_float64(case, grads, rounded_out=None):
    """Returns the textbook's `results_and_gradients`.

    The backward kernels take `delta` from the result as it was rounded. Given that result, so does this.
    """
    leaves = [tensor.detach().double().requires_grad_() for tensor in case.inputs]
    out, lse = textbook_results(case.with_inputs(leaves))
    results = [out.detach(), lse.detach()][: case.result_count]
    if grads is None:
        return results
    grad, lse_grad = grads[0].double(), grads[1].double() if len(grads) == 2 else torch.zeros_like(lse)
    if rounded_out is not None:
        change_of_delta = (grad * (rounded_out - out.detach())).sum(-1)
        lse_grad = lse_grad - (change_of_delta if case.op == ATTENTION else change_of_delta.T)
    return [*results, *torch.autograd.grad([out, lse], leaves, [grad, lse_grad])]


def assert_close_to_float64(case, grads, actual):
    """Allows a few roundings to bfloat16. The tests of accuracy are tighter, but need well-behaved inputs."""
    query, option = case.args[0], case.options.get
    scale_factor = max(abs(option("scale") or 0) * math.sqrt(query.shape[-1]), 1)
    for position, (got, exact) in enumerate(zip(actual, in_float64(case, grads, actual[0]), strict=True)):
        largest = exact.nan_to_num(0, 0, 0).abs().max() if exact.numel() else 0
        floor = 0.02 * (1 if position < case.result_count else scale_factor)
        torch.testing.assert_close(
            got.double(),
            exact,
            rtol=0,
            atol=0.02 * float(largest) + floor,
            msg=lambda message, position=position: f"{message}\nTensor {position} of: {case}",
        )


def assert_same_when_decoded(case, results, samples=4):
    """Decodes some queries alone, each from only its own first visible key to its last."""
    if case.op != ATTENTION:
        case, results = packed_by_a_mask(case), as_a_batch_of_one(results)
    visible = visible_keys(case)
    candidates = visible.any(-1).nonzero()
    for batch, head, query in candidates[torch.randperm(len(candidates))[:samples]].tolist():
        seen = visible[batch, head, query].nonzero()
        span = slice(int(seen[0]), int(seen[-1]) + 1)
        alone = part_of(case, slice(batch, batch + 1), slice(query, query + 1), span)
        decoded = [result[0, head, 0] for result in alone.without("is_causal", "window_size").results()]
        context = f"query {batch, head, query}, decoded from the keys {span} of {case}"
        assert_all_same_bits(decoded, [result[batch, head, query] for result in results], context)


def is_comparable_to_float64(case):
    """Returns False if a NaN may be seen, or if float32 loses the scores beside a huge mask entry."""
    if case.op != ATTENTION:
        return True
    mask = case.options.get("attn_mask")
    if mask is not None and mask.is_floating_point() and (visible_keys(case) & (mask.cpu() < -1000)).any():
        return False
    return all(tensor.isfinite().all() for tensor in case.inputs)


def run_each_way(target, case, grads):
    """Returns the results and gradients of a first call, which runs in Python. A repeat in C++ must agree."""
    with replanning():
        assert redux.explain(case.op, *case.args, **case.options).backend == target.backend
        first = case.results_and_gradients(grads)
        if target.backend != "reference" and not target.interpreted:
            assert_all_same_bits(case.results_and_gradients(grads), first, f"a repeat of {case}")
    return first


def check(target, case, grads=None, expected=None):
    """Checks the results of a case that is on the target's device, and with `grads` its gradients."""
    with redux.use_backend(target.backend):
        actual = run_each_way(target, case, grads)
        if target.has_oracle(case.op, case.args[0].dtype):
            assert_all_same_bits(actual, expected or case.expected(grads), f"{case} on {target.name}")
            return actual
        if is_comparable_to_float64(case):
            assert_close_to_float64(case, grads, actual)
        if not case.options.get("dropout_p"):
            assert_same_when_decoded(case, actual[: case.result_count])
    return actual


def check_on_targets(case, grads, targets):
    """Checks a case that is on the CPU on every target that takes it."""
    dtype, expected = case.args[0].dtype, None
    for target in targets:
        if not target.takes(case.op, dtype):
            continue
        # Each device draws other seeds for dropout. Without it, the oracle need only run once.
        if expected is None and target.has_oracle(case.op, dtype) and not case.options.get("dropout_p"):
            expected = case.expected(grads)
        placed_grads = None if grads is None else [grad.to(target.device) for grad in grads]
        check(target, case.to(target.device), placed_grads, expected)


def check_with_gradients(target, case):
    return check(target, case, case.random_grads())
