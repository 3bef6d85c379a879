"""Defines attention's private operators: a forward and a backward one, for padded and for packed sequences.

Each is a subclass of `Operator` (`_runtime/rules.py`), which holds its schema, checks, derivatives and `vmap`
rule. Checking and planning see each tensor as an `Operand`, which is its layout without its data.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._backends.gpu import device_info
from torch_reduce_ops._core.dtypes import HALVES, autocast_to_narrow
from torch_reduce_ops._core.geometry import next_power_of_two
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._runtime.planner import Planner
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import Operator, kernels_in

from .call import AttentionCall
from .derivatives import gradients, gradients_of_gradients, tangents_of_gradients, tangents_of_results
from .plan import plan_attention
from .problem import GRADIENT_BUFFERS, KEYS_PER_BLOCK, AttentionProblem
from .shapes import backward_results, forward_results

_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor? sinks"
_OPTIONS = "float? scale, bool enable_gqa, SymInt left, SymInt right, float? softcap"
_PADDED = f"{_INPUTS}, Tensor? attn_mask, Tensor? seeds, bool is_causal, float dropout_p, {_OPTIONS}"
_PACKED = f"{_INPUTS}, Tensor cu_seq_q, Tensor? cu_seq_k, SymInt max_q, SymInt max_k, {_OPTIONS}"
_RESULTS_AND_GRADS = "Tensor out, Tensor statistics, Tensor grad, Tensor? statistics_grad"


def _without_autocast(query: Tensor) -> torch.autocast:
    """Turns autocast off for the query's device, using only torch's public interface.

    `torch_private.eager.without_autocast` would make every gradient depend on a private name of torch's.
    """
    return torch.autocast("cuda" if query.is_cuda else "cpu", enabled=False)


class _AttentionOperator(Operator[AttentionCall[Any]]):
    """What all four operators share."""

    call_type = AttentionCall
    kernels = kernels_in(__package__, ("triton", "cpu", "reference"))
    differentiable = True

    def plan(self, call: AttentionCall[Operand], results: Sequence[Operand], planner: Planner) -> None:
        plan_attention(planner, call, results)

    def why_not(self, backend: str, problem: AttentionProblem) -> str | None:
        """Returns the reason why a backend cannot compute this call, or None if it can."""
        attention, on_gpu = problem.attention, problem.device.type == "cuda"
        if backend == "reference" and on_gpu and attention.element in HALVES:
            return "cannot repeat the tensor cores' arithmetic, which 16-bit attention on a GPU uses"
        if backend == "triton" and attention.element == torch.float64:
            return "has no float64 attention"
        page_strides = attention.key.batch, attention.key.row, attention.value.batch, attention.value.row
        if backend == "triton" and attention.sequences.page_size and max(page_strides) >= 2**32:
            return "takes only pages, and keys within them, that lie under 2^32 elements apart"
        if backend == "triton" and on_gpu and attention.element == torch.float32:
            row_bytes = 4 * next_power_of_two(max(attention.head_size, attention.value_size, 1))
            needed_kib = ((KEYS_PER_BLOCK + 16) * row_bytes >> 10) + 8  # A block of keys, and 16 queries.
            if device_info(problem.device).shared_bytes < needed_kib << 10:
                return f"needs {needed_kib} KiB of shared memory for float32 heads of this size"
        return None


class _Forward(_AttentionOperator):
    """Returns attention's result, and each query's statistics (problem.py)."""

    result_names = ("out", "statistics")
    saves_results = True
    autocast_devices = ("cpu", "cuda")

    def results(self, call: AttentionCall[Operand]) -> Sequence[Operand]:
        return forward_results(call)

    def backward(
        self,
        call: AttentionCall[Tensor],
        results: Sequence[Any],
        grads: Sequence[Any],
        needed: Collection[str],
    ) -> Mapping[str, Tensor]:
        (out, statistics), (grad, statistics_grad) = results, grads
        grad = torch.zeros_like(out) if grad is None else grad
        call = call._replace(out=out, statistics=statistics, grad=grad, statistics_grad=statistics_grad)
        with _without_autocast(call.query):
            return gradients(call, needed)

    def jvp(
        self, call: AttentionCall[Tensor], results: Sequence[Any], tangents: Mapping[str, Tensor]
    ) -> Sequence[Tensor]:
        with _without_autocast(call.query):
            return tangents_of_results(call, results[0], tangents)

    def autocast(self, call: AttentionCall[Tensor]) -> AttentionCall[Tensor]:
        return self.map_tensors(call._replace(sinks=None), autocast_to_narrow)._replace(sinks=call.sinks)


class PaddedForward(_Forward):
    name = "_scaled_dot_product_attention"
    parameters = _PADDED
    saved_inputs = ("query", "key", "value", "sinks", "attn_mask", "seeds")

    def vmap(self, call: AttentionCall[Tensor], batched: Collection[str], size: int) -> Any:
        """Computes all samples in one call, in which vmap's dim comes before every other leading dim.

        `batched` names the tensors that have vmap's dim, which is their first.
        """
        tensors = self.tensors(call)
        # The sinks and the seeds lack the last two dims, so those are counted in.
        missing_dims = {name: 2 if name in ("sinks", "seeds") else 0 for name in tensors}
        ranks = {
            name: tensor.dim() + missing_dims[name] - (name in batched) for name, tensor in tensors.items()
        }
        main_ranks = [ranks[name] for name in ("query", "key", "value")]
        if min(main_ranks) < (3 if call.enable_gqa else 2) or max(ranks.values()) > max(main_ranks):
            return super().vmap(call, batched, size)  # Looping over the samples raises any usual error.
        if "query" not in batched:  # A batched mask alone would not give the result vmap's dim.
            tensors["query"] = call.query.expand(size, *call.query.shape)
        for name in {"query", *batched}:
            for _ in range(max(main_ranks) - ranks[name]):
                tensors[name] = tensors[name].unsqueeze(1)
        return self(call._replace(**tensors))


class PackedForward(_Forward):
    name = "_varlen_attn"
    parameters = f"{_PACKED}, Tensor? seqused_k, Tensor? block_table"
    saved_inputs = ("query", "key", "value", "sinks", "cu_seq_q", "cu_seq_k")


class _Backward(_AttentionOperator):
    """Returns the gradients of the query, key and value, and what each query adds to its sink's gradient."""

    result_names = GRADIENT_BUFFERS

    def results(self, call: AttentionCall[Operand]) -> Sequence[Operand]:
        return backward_results(call)

    def backward(
        self,
        call: AttentionCall[Tensor],
        results: Sequence[Any],
        grads: Sequence[Any],
        needed: Collection[str],
    ) -> Mapping[str, Tensor]:
        with _without_autocast(call.query):
            return gradients_of_gradients(call, grads, needed)

    def jvp(
        self, call: AttentionCall[Tensor], results: Sequence[Any], tangents: Mapping[str, Tensor]
    ) -> Sequence[Tensor]:
        with _without_autocast(call.query):
            return tangents_of_gradients(call, tangents)


class PaddedBackward(_Backward):
    """The backward of a padded batch. Every tensor must start with one batch dim, and then the heads."""

    name = "_attention_gradients"
    parameters = f"{_PADDED}, {_RESULTS_AND_GRADS}"
    saved_inputs = (*PaddedForward.saved_inputs, "grad", "statistics_grad")

    def vmap(self, call: AttentionCall[Tensor], batched: Collection[str], size: int) -> Any:
        """Makes one call, in which vmap's dim is merged with the batch."""
        merged = {
            name: (tensor if name in batched else tensor.expand(size, *tensor.shape)).flatten(0, 1)
            for name, tensor in self.tensors(call).items()
        }
        *grads, sink_terms = self(call._replace(**merged))
        samples = size, call.query.shape[-4]
        sink_terms = sink_terms.expand(size, 0) if call.sinks is None else sink_terms.unflatten(0, samples)
        return *(grad.unflatten(0, samples) for grad in grads), sink_terms


class PackedBackward(_Backward):
    name = "_varlen_attn_gradients"
    parameters = f"{_PACKED}, {_RESULTS_AND_GRADS}"
    saved_inputs = (*PackedForward.saved_inputs, "grad", "statistics_grad")


for _operator in (PaddedForward(), PackedForward(), PaddedBackward(), PackedBackward()):
    register(_operator)
