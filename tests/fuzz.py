"""A seeded differential fuzzer: random calls on every backend, against the oracle.

Run it as `python tests/fuzz.py --cases 100000 --jobs 8`. A case depends only on its seed.
"""

import argparse
import math
import multiprocessing
import random
import sys
import traceback
from functools import partial
from typing import NamedTuple

import oracle
import pytest
import torch
from support import (
    FLOATS,
    NUMBERS,
    OPS_AND_DTYPES,
    TARGETS,
    Fenced,
    assert_same_bits,
    on_a_small_card,
    strided,
)

import torch_reduce_ops as redux

TAKE_EMPTY_DIMS = (*oracle.BITWISE, "sum", "nansum", "prod", "mean", "any", "all")


class Call(NamedTuple):
    op: str
    inputs: list  # On the CPU.
    options: dict
    out_layout: tuple | None  # The arguments of a Fenced.


def draw_size(rng):
    power = 2 ** rng.randint(1, 14)
    near_power, anything = power + rng.randint(-1, 1), int(2 ** rng.uniform(0, 17))
    return rng.choice([rng.randint(1, 9), rng.randint(1, 9), power, near_power, anything])


def draw_shape(rng, most_elements, may_be_empty):
    shape = [draw_size(rng) for _ in range(rng.choice([2, 1, 2, 3, 3, 0, 4, 5]))]
    while math.prod(shape) > most_elements:
        dim = rng.choice([dim for dim, size in enumerate(shape) if size > 1])
        shape[dim] = min(shape[dim] // 2, draw_size(rng))
    if shape and may_be_empty and rng.randrange(30) == 29:
        shape[rng.randrange(len(shape))] = 0
    return shape


def draw_order(rng, rank):
    return rng.sample(range(rank), rank) if rng.randrange(3) == 2 else range(rank)


def draw_strides(rng, shape):
    """Dense in some order of the dims, now and then padded, stepped, expanded or overlapping."""
    strides, span = [0] * len(shape), 1
    for dim in reversed(draw_order(rng, len(shape))):
        change = rng.choice(["none"] * 10 + ["padded", "stepped", "expanded", "overlapping"])
        strides[dim] = {"stepped": 2 * span, "expanded": 0, "overlapping": span // 2}.get(change, span)
        span = max(span, strides[dim] * shape[dim]) + (rng.randint(1, 16) if change == "padded" else 0)
    return tuple(strides)


def special_values(dtype):
    if dtype not in FLOATS:
        return [0, 1, torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    limits = torch.finfo(dtype)
    positive = [0.0, 1.0, limits.max, limits.tiny, limits.tiny * limits.eps, math.inf]
    return [math.nan, *positive, *(-value for value in positive)]


def draw_input(rng, op, dtype, shape, length=1):
    offset = rng.choice([0, 0, 0, rng.randint(1, 16)])
    input = strided(op, dtype, "cpu", shape, draw_strides(rng, shape), offset, length)
    if dtype in NUMBERS and rng.randrange(3) == 2:
        stored = input.new_empty(0).set_(input.untyped_storage())
        values = torch.tensor(rng.sample(special_values(dtype), rng.randint(1, 3)), dtype=dtype)
        chosen = torch.rand(len(stored)) < rng.choice([1 / max(length, 2), 0.5, 1])
        stored[chosen] = values[torch.randint(len(values), (int(chosen.sum()),))]
    return input


def draw_add(rng, most_elements):
    shape, dtype, inputs = draw_shape(rng, most_elements, True), rng.choice(NUMBERS), []
    for _ in range(2):
        own = [rng.choice([size] * 5 + [1]) for size in shape][rng.choice([0, 0, 0, 1]) :]
        inputs.append(draw_input(rng, "add", rng.choice([dtype] * 7 + [rng.choice(NUMBERS)]), own))
    return "add", inputs, {}


def draw_reduction(rng, most_elements):
    op, dtype = rng.choice(OPS_AND_DTYPES)
    shape = draw_shape(rng, most_elements, op in TAKE_EMPTY_DIMS)
    rank = max(len(shape), 1)
    dims = [dim - rng.choice([0, rank]) for dim in rng.sample(range(rank), rng.randint(1, rank))]
    dim = rng.choice([dims[0]] * 4 + [None] + ([] if op.startswith("arg") else [dims, dims, []]))
    options = {"dim": dim, "keepdim": rng.choice([False, True])}
    if op == "vector_norm":
        options["ord"] = rng.choice([2, 1, math.inf])
    if op in ("sum", "nansum", "prod", "mean", "vector_norm") and rng.randrange(5) == 4:
        # A float out of an integer's range has no defined conversion.
        wider = [each for each in FLOATS if each.itemsize > dtype.itemsize] or [dtype]
        options["dtype"] = rng.choice(
            wider if op == "vector_norm" else FLOATS if dtype in FLOATS else NUMBERS
        )
    reduced = [dim] if isinstance(dim, int) else dim or range(rank)
    length = math.prod(shape[each] for each in reduced if shape)
    return op, [draw_input(rng, op, dtype, shape, length)], options


def draw_call(rng, most_elements=300_000):
    torch.manual_seed(rng.getrandbits(32))
    op, inputs, options = (draw_add if rng.randrange(8) == 7 else draw_reduction)(rng, most_elements)
    out_layout = rng.randint(1, 2), rng.randint(0, 3), rng.getrandbits(16)
    return Call(op, inputs, options, rng.choice([None, out_layout]))


def moved(input, device):
    """With the same strides and offset."""
    storage = input.untyped_storage().to(device=device)
    return input.new_empty(0, device=device).set_(
        storage, input.storage_offset(), input.shape, input.stride()
    )


def check_on(target, call, expected):
    op, inputs, options, out_layout = call
    fenced = None
    if out_layout:
        step, offset, seed = out_layout
        fenced = Fenced(
            expected, target.device, step, offset, draw_order(random.Random(seed), expected.dim())
        )
    placed = [moved(input, target.device) for input in inputs]
    with redux.use_backend(target.backend):
        actual = target.run(op, *placed, **options, out=fenced and fenced.out)
    layouts = [(each.dtype, tuple(each.shape), each.stride(), each.storage_offset()) for each in placed]
    assert_same_bits(actual, expected, f"{op} {options} on {target.name}; inputs: {layouts}")
    if fenced:
        fenced.assert_intact()
    elif op == "add" and inputs[0].dtype == inputs[1].dtype:
        assert actual.stride() == torch.add(*inputs).stride(), layouts


def check_call(call, targets):
    op, inputs, options, _ = call
    expected = oracle.add(*inputs) if op == "add" else oracle.reduce(op, *inputs, **options)
    for target in targets:
        check_on(target, call, expected)
        if target.backend == "cuda" and op != "add" and inputs[0].nbytes > 4096:
            with on_a_small_card():
                check_on(target, call, expected)


def failure_of(seed, targets):
    """None if the case passes."""
    try:
        check_call(draw_call(random.Random(seed)), targets)
    except (Exception, pytest.fail.Exception):
        names = ",".join(target.name for target in targets)
        return f"{traceback.format_exc(-1)}python tests/fuzz.py --first {seed} --cases 1 --targets {names}"
    return None


def main():
    known = {each.name: each for each in TARGETS if torch.cuda.device_count() or not each.on_gpu}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--targets", default=",".join(known), help="default: %(default)s")
    args = parser.parse_args()
    if unknown := set(args.targets.split(",")) - set(known):
        parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(known)}")
    check = partial(failure_of, targets=[known[name] for name in args.targets.split(",")])
    failures = 0
    with multiprocessing.get_context("fork").Pool(args.jobs, torch.set_num_threads, (1,)) as pool:
        for done, failure in enumerate(pool.imap(check, range(args.first, args.first + args.cases), 16), 1):
            failures += failure is not None
            if failure or done % 1000 == 0 or done == args.cases:
                print(failure or f"{done} cases, {failures} failed", flush=True)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
