"""A whole model under `invariant`, against plain torch: a Llama on a GPU, and SmolLM2 on the CPU."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

import torch_reduce_ops

from .compare import Times, with_ratios

LLAMA = {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 8192,
    "vocab_size": 128256,
}
_MICROBATCHES = 8


def random_language_model(name: str, sizes: dict[str, int], device: torch.device) -> Any:
    """Returns a bfloat16 model of the architecture that `transformers` calls `name`, with random weights."""
    import transformers

    loader: Any = transformers.AutoModelForCausalLM
    with device:
        return loader.from_config(transformers.AutoConfig.for_model(name, **sizes), dtype=torch.bfloat16)


def _model(device: torch.device) -> Any:
    import transformers

    if device.type != "cpu":
        return random_language_model("llama", LLAMA, device)
    loader: Any = transformers.AutoModelForCausalLM
    return loader.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)


def training_step(model: Any, tokens: torch.Tensor, **inputs: torch.Tensor) -> None:
    """Runs a forward and a backward pass, and drops the gradients."""
    model(tokens, labels=tokens, use_cache=False, **inputs).loss.backward()
    model.zero_grad()


def _wall(step: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(6):
        start = time.perf_counter()
        step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1e6


def _kernels(step: Callable[[], object]) -> float:
    """The time in which some kernel runs. With PDL, one that waits for the one before overlaps it."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        step()
        torch.cuda.synchronize()
    kernels = (each.time_range for each in trace.events() if each.device_type.name == "CUDA")
    busy = reached = 0.0
    for start, end in sorted((each.start, each.end) for each in kernels):
        busy += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return busy


def _steps(model: Any) -> Iterator[tuple[str, Callable[[], object]]]:
    on_gpu = model.device.type == "cuda"
    length, tokens = 1024 if on_gpu else 128, partial(torch.randint, 1000, device=model.device)

    @torch.no_grad()
    def infer(ids: torch.Tensor, cache: Any = None) -> None:
        model(ids, past_key_values=cache, use_cache=cache is not None).logits.log_softmax(-1)
        if cache is not None:
            cache.crop(-1)

    batch = 8 if on_gpu else 1
    yield f"prefill {batch}x{length}", partial(infer, tokens((batch, length)))
    for batch in (1, 32 if on_gpu else 8):
        with torch.no_grad():
            cache = model(tokens((batch, length)), logits_to_keep=1).past_key_values
        yield f"decode {batch}", partial(infer, tokens((batch, 1)), cache)
    batch = 4 if on_gpu else 1
    yield f"training {batch}x{length}", partial(training_step, model, tokens((batch, length)))


@torch.no_grad()
def _changed(model: Any) -> dict[str, int]:
    """How many tokens' log-probs change in some bit with the way of running."""
    tokens = torch.randint(1000, (1, 200), generator=torch.Generator().manual_seed(0)).to(model.device)
    expected = model(tokens).logits.log_softmax(-1)[0]

    def count(logits: torch.Tensor) -> int:
        return int((logits.log_softmax(-1) != expected[-len(logits) :]).any(-1).sum())

    def after(first: int, step: int) -> torch.Tensor:
        cache = model(tokens[:, :first]).past_key_values
        return torch.cat(
            [model(each, past_key_values=cache).logits[0] for each in tokens[:, first:].split(step, 1)]
        )

    batch = torch.nn.functional.pad(tokens, (13, 0)).repeat(2, 1)
    mask = (torch.arange(213, device=model.device) >= batch.new_tensor([[13], [0]])).long()
    padded = model(batch, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits[0, 13:]
    return {
        "of 200 tokens, changed by left padding in a batch": count(padded),
        "of the last 100, by a prefill in two chunks": count(after(100, 100)),
        "of the last 8, by decoding them": count(after(192, 1)),
    }


@contextmanager
def running_as(name: str) -> Iterator[None]:
    """Runs the body as plain torch if the name is "torch", or else under `invariant` on that backend."""
    if name == "torch":
        yield
    else:
        with torch_reduce_ops.invariant(strict=True), torch_reduce_ops.use_backend(name):
            yield


def model_times(backends: Sequence[str], device: torch.device) -> Times:
    times: Times = {}
    changes: Times = {}
    model = _model(device)
    for name in (*backends, "torch"):
        with running_as(name):
            for case, count in _changed(model).items():
                changes.setdefault(case, {})[name] = count
    for case, step in _steps(model):
        for name in (*backends, "torch"):
            with running_as(name):
                times.setdefault(f"{case}, wall clock", {})[name] = _wall(step, device)
                if device.type == "cuda":
                    times.setdefault(f"{case}, kernels", {})[name] = _kernels(step)
    return changes | with_ratios(times, backends, "model")


def override_times(backends: Sequence[str], device: torch.device) -> Times:
    """A training step so short that the host sets its pace."""
    model, ids = _model(device), torch.randint(1000, (1, 128 if device.type == "cuda" else 8), device=device)
    step = partial(training_step, model, ids)

    # In turns, since the host's speed drifts by more than the difference.
    rounds: dict[str, list[float]] = {name: [] for name in ("torch", *backends)}
    for _ in range(5 if device.type == "cuda" else 1):
        rounds["torch"].append(_wall(step, device))
        for backend in backends:
            with torch_reduce_ops.override_torch(), torch_reduce_ops.use_backend(backend):
                rounds[backend].append(_wall(step, device))
    times = {name: statistics.median(each) for name, each in rounds.items()}
    return with_ratios({"training under override_torch, wall clock": times}, backends, "override")


@torch_reduce_ops.invariant(strict=True)
def accumulation_times(backends: Sequence[str], device: torch.device) -> Times:
    """A step of `distributed.accumulate` on one rank, against ordinary accumulation."""
    from torch_reduce_ops._integrations.ranks.open_tree import sizes_of_subtrees

    model, on_gpu = _model(device), device.type == "cuda"
    data = torch.randint(1000, (_MICROBATCHES, *((4, 1024) if on_gpu else (1, 64))), device=device)

    def step(loop: Callable[[int], Any]) -> None:
        model.zero_grad()
        for index in loop(_MICROBATCHES):
            model(data[index], labels=data[index], use_cache=False).loss.backward()

    loops = {"accumulate": partial(torch_reduce_ops.distributed.accumulate, model), "ordinary": range}
    found: Times = {"step": {}}
    for name, loop in loops.items():
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        found["step"][name] = _wall(partial(step, loop), device)  # type: ignore[arg-type]
        if on_gpu:
            found.setdefault("peak MiB", {})[name] = torch.cuda.max_memory_allocated() / 2**20
    for row in found.values():
        row["accumulate / ordinary"] = row["accumulate"] / row["ordinary"]
    count, size = model.num_parameters(), model.dtype.itemsize
    for ranks in (2, 4, 8):  # Float32 subtrees go out, and then this rank's results.
        subtrees = len(sizes_of_subtrees(range(_MICROBATCHES // ranks)))
        sent = count * (4 * subtrees + size) * (ranks - 1) / ranks
        found[f"MiB that each of {ranks} ranks would send, computed"] = {"accumulate": sent / 2**20}
    return found
