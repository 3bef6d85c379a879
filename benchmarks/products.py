"""Matrix products against torch's, which are cuBLAS's on a GPU: `linear`, its gradients, and the experts'.

Both sides make the same call of torch, and ours does so under `invariant`.
"""

from __future__ import annotations

import itertools
import math
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .compare import Function, Times, with_ratios
from .model import running_as
from .timing import copies_to_rotate, cpu_microseconds, gpu_microseconds, release_memory
from .whole_models import allowing_tf32


class Model(NamedTuple):
    """The sizes of a transformer's layers."""

    width: int
    feed_forward: int
    key_width: int

    @property
    def weights(self) -> list[tuple[int, int]]:
        """The distinct shapes (outputs, inputs) of a layer's weights, in attention and the feed-forward."""
        width, feed_forward, key_width = self
        return list(
            dict.fromkeys([(width, width), (key_width, width), (feed_forward, width), (width, feed_forward)])
        )


# Of these models' weights, only BERT's 1024x4096 also guided the tuning.
MODELS = {
    "Llama-3-70B": Model(8192, 28672, 1024),
    "Llama-3.2-3B": Model(3072, 8192, 1024),
    "Qwen3-14B": Model(5120, 17408, 1024),
    "Qwen2.5-1.5B": Model(1536, 8960, 256),
    "Gemma-2-2B": Model(2304, 9216, 1024),
    "TinyLlama": Model(2048, 5632, 256),
    "SmolLM2-360M": Model(960, 2560, 320),
    "BERT-large": Model(1024, 4096, 1024),
    "GPT-2-XL": Model(1600, 6400, 1600),
}
_FLOAT_MODELS = "TinyLlama", "BERT-large", "GPT-2-XL"
_MOST_ROWS, _ROW_COUNTS_OF_A_WEIGHT = 16384, 3
_WEIGHTS_ON_THE_CPU, _ROWS_ON_THE_CPU = ((576, 576), (1536, 576), (2048, 2048)), (1, 4, 16, 64, 256, 1024)
_WAYS = "linear", "input's gradient", "weight's gradient"

# These give the number of experts, how many of them a token takes, and the outputs and inputs of a weight.
_EXPERTS = {
    "Qwen3-30B-A3B": (128, 8, 1536, 2048),
    "OLMoE": (64, 8, 2048, 1024),
    "Mixtral": (8, 2, 4096, 14336),
    "gpt-oss-20b": (32, 4, 5760, 2880),
}
_EXPERT_TOKENS = 32, 8192


def _factors(way: str, rows: int, weight: tuple[int, int], like: Tensor, *experts: int) -> list[Tensor]:
    """Returns the two factors, in the layouts that autograd gives them."""

    def normal(*shape: int) -> Tensor:
        return like.new_empty(shape).normal_()

    if way == "linear":
        return [normal(rows, weight[1]), normal(*experts, *weight).mT]
    if way == "input's gradient":
        return [normal(rows, weight[0]), normal(*experts, *weight)]
    return [normal(rows, weight[0]).T, normal(rows, weight[1])]


def _time(function: Function, make: Callable[[], list[Tensor]], backends: Sequence[str]) -> dict[str, float]:
    """Times each backend and torch, after checking that the backends have the bits of our own kernels."""
    first = make()
    on_gpu = first[0].is_cuda
    with running_as("triton" if on_gpu else "cpu"):
        expected = function(*first).view(torch.uint8)
    # The result counts too, since every call's is kept, and a weight's gradient may dwarf its inputs.
    size = sum(tensor.nbytes for tensor in (*first, expected))
    inputs = [first, *(make() for _ in range(copies_to_rotate(size if on_gpu else 8 * size) - 1))]
    clock = partial(gpu_microseconds, replays=3) if on_gpu else partial(cpu_microseconds, repeats=3)
    times = {}
    for name in (*backends, "torch"):
        if name == "torch" and not on_gpu:  # Its 16-bit products are slow on most CPUs.
            inputs = [[tensor.float() for tensor in tensors] for tensors in inputs]
        with running_as(name):
            if name != "torch" and not torch.equal(function(*first).view(torch.uint8), expected):
                raise RuntimeError(f"{name} has other bits than our own kernel")
            times[name] = clock([partial(function, *tensors) for tensors in inputs])
    if torch.cuda.memory_reserved() > 16 << 30:
        release_memory()
    return times


def _table(
    title: str, way: str, sizes: Sequence[tuple[int, tuple[int, int]]], like: Tensor, backends: Sequence[str]
) -> Times:
    times: Times = {}
    for rows, weight in sizes:
        case = f"{title}, {rows} rows by {weight[0]}x{weight[1]}"
        times[case] = _time(torch.mm, partial(_factors, way, rows, weight, like), backends)
        print(f"  {case}: {times[case]}", file=sys.stderr, flush=True)
    return with_ratios(times, backends, title)


def _random_sizes(
    models: Sequence[str], count: int, draws: random.Random
) -> Iterator[tuple[int, tuple[int, int]]]:
    """Yields each weight with this many row counts, whose logarithms are spread evenly."""
    for model in models:
        for weight, part in itertools.product(MODELS[model].weights, range(count)):
            yield math.floor(_MOST_ROWS ** ((part + draws.random()) / count)), weight


def _product_times(backends: Sequence[str], device: torch.device, seed: int) -> Times:
    like, draws = torch.empty(0, dtype=torch.bfloat16, device=device), random.Random(seed)
    if device.type == "cpu":
        sizes = list(itertools.product(_ROWS_ON_THE_CPU, _WEIGHTS_ON_THE_CPU))
        return _table("float32", "linear", sizes, like.float(), backends) | _table(
            "bfloat16", "linear", sizes, like, backends
        )
    times: Times = {}
    for way in _WAYS:
        times |= _table(
            way, way, list(_random_sizes(list(MODELS), _ROW_COUNTS_OF_A_WEIGHT, draws)), like, backends
        )
    return times


def _float_times(backends: Sequence[str], device: torch.device, seed: int) -> Times:
    times: Times = {}
    draws = random.Random(seed)
    for (title, dtype), way in itertools.product(
        (("TF32", torch.float32), ("float32", torch.float32), ("float64", torch.float64)), _WAYS
    ):
        like, sizes = torch.empty(0, dtype=dtype, device=device), list(_random_sizes(_FLOAT_MODELS, 2, draws))
        with allowing_tf32() if title == "TF32" else nullcontext():
            times |= _table(f"{title} {way}", way, sizes, like, backends)
    return times


def _offsets(experts: int, rows: int, is_skewed: bool, draws: random.Random) -> list[int]:
    """Returns where each expert's rows end. Skewed routing follows a power law."""
    chances = [1 / (rank + 1) if is_skewed else 1 for rank in range(experts)]
    draws.shuffle(chances)
    counts = torch.tensor(draws.choices(range(experts), chances, k=rows)).bincount(minlength=experts)
    return counts.cumsum(0).tolist()


def _expert_times(backends: Sequence[str], device: torch.device, seed: int) -> Times:
    like, draws = torch.empty(0, dtype=torch.bfloat16, device=device), random.Random(seed)
    times: Times = {}
    for way in _WAYS:
        table: Times = {}
        for model, tokens, routing in itertools.product(_EXPERTS, _EXPERT_TOKENS, ("even", "skewed")):
            experts, taken, outputs, inputs = _EXPERTS[model]
            ends = _offsets(experts, tokens * taken, routing == "skewed", draws)
            grouped = partial(torch._grouped_mm, offs=torch.tensor(ends, dtype=torch.int32, device=device))
            case = f"{way}, {model}, {tokens} tokens, {routing}"
            table[case] = _time(
                grouped, partial(_factors, way, ends[-1], (outputs, inputs), like, experts), backends
            )
            print(f"  {case}: {table[case]}", file=sys.stderr, flush=True)
        times |= with_ratios(table, backends, way)
    return times


PRODUCT_SUITES = {"products": _product_times, "products-float": _float_times, "experts": _expert_times}
