"""A seeded differential fuzzer: random calls on every backend, against the oracle.

Run it as `python tests/fuzz.py --cases 100000 --jobs 8`. A case depends only on its seed and the options,
except that a machine with a GPU draws attention from fewer kernel variants (draws/attention.py).
"""

import argparse
import importlib
import multiprocessing
import pkgutil
import random
import sys
import traceback
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import attention_checks
import draws
import interpreter
import oracle
import pytest
import torch
from attention_cases import Case
from oracle.products import on_tensor_cores
from support import (
    ATTENTION_OPS,
    TARGETS,
    TENSOR_CORE_OPS,
    Fenced,
    assert_all_same_bits,
    assert_same_bits,
    moved,
    on_a_small_gpu,
)

import torch_reduce_ops as redux
from torch_reduce_ops._runtime.rules import as_tuple, operator_behind

KINDS = {
    each.name: importlib.import_module(f"draws.{each.name}") for each in pkgutil.iter_modules(draws.__path__)
}


class Call(NamedTuple):
    op: str
    inputs: list  # On the CPU.
    options: dict
    out_layout: tuple | None  # The arguments of a Fenced.


def draw_call(rng, most_elements=300_000, kinds=KINDS):
    torch.manual_seed(rng.getrandbits(32))
    op, inputs, options = rng.choice([KINDS[name] for name in kinds for _ in range(KINDS[name].WEIGHT)]).draw(
        rng, most_elements
    )
    out_layout = rng.randint(1, 2), rng.randint(0, 3), rng.getrandbits(16)
    return Call(
        op, inputs, options, rng.choice([None, out_layout]) if operator_behind(op).takes_out else None
    )


def check_on(target, call, expected):
    op, inputs, options, out_layout = call
    fenced = None
    if out_layout:
        step, offset, seed = out_layout
        fenced = Fenced(
            expected, target.device, step, offset, draws.draw_order(random.Random(seed), expected.dim())
        )
    placed = [moved(input, target.device) for input in inputs]
    given = {name: moved(option, target.device) for name, option in options.items()}
    layouts = [
        (tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
        for tensor in filter(torch.is_tensor, placed)
    ]
    if op in TENSOR_CORE_OPS and on_tensor_cores(placed[0]):
        expected = oracle.expected(op, *placed, **given)
    with redux.use_backend(target.backend):
        for actual in target.run_each_way(op, *placed, **given, **({"out": fenced.out} if fenced else {})):
            context = f"{op} {options} on {target.name}; inputs: {layouts}"
            assert_all_same_bits(as_tuple(actual), as_tuple(expected), context)
    if fenced:
        fenced.assert_intact()
    elif operator_behind(op).elementwise and len({each.dtype for each in inputs}) == 1:
        assert actual.stride() == getattr(torch, op)(*inputs).stride(), layouts


def draw_grad(like):
    grad = torch.randn(like.shape[::-1]).to(like.dtype).permute([*range(like.dim())][::-1])
    return grad if like.numel() % 3 == 0 else grad.contiguous()


def check_gradients_on(target, call, grad, expected):
    op, inputs, options, _ = call
    wanting = []

    def leaf(each):
        placed = moved(each, target.device)
        if torch.is_tensor(each) and each.is_floating_point():
            wanting.append(placed.requires_grad_())
        return placed

    if op in TENSOR_CORE_OPS and on_tensor_cores(grad.to(target.device)):
        placed = (moved(input, target.device) for input in inputs)
        expected = oracle.GRADIENTS[op](grad.to(target.device), *placed, **options)
    with redux.use_backend(target.backend):
        result = target.run(op, *map(leaf, inputs), **{name: leaf(each) for name, each in options.items()})
        actual = torch.autograd.grad(result, wanting, grad.to(target.device))
    for got, wanted in zip(actual, expected, strict=True):
        assert_same_bits(got, wanted, f"gradient of {op} {inputs[0].shape} {options} on {target.name}")


def check_call(call, targets):
    op, inputs, options, _ = call
    if op in ATTENTION_OPS:
        case = Case(op, inputs, options)
        attention_checks.check_on_targets(case, draws.attention.draw_grads(case), targets)
        return
    expected = oracle.expected(op, *inputs, **options)
    if op in oracle.GRADIENTS:
        grad = draw_grad(expected)
        expected_gradients = oracle.GRADIENTS[op](grad, *inputs, **options)
    first = next(filter(torch.is_tensor, inputs))
    for target in targets:
        if not (target.takes(op, first.dtype) and target.has_oracle(op, first.dtype)):
            continue
        small = target.backend == "cuda" and first.nbytes > 4096
        for gpu in (nullcontext, on_a_small_gpu)[: 1 + small]:
            with gpu():
                check_on(target, call, expected)
                if op in oracle.GRADIENTS:
                    check_gradients_on(target, call, grad, expected_gradients)


def most_elements_for(targets):
    """Triton's interpreter takes minutes over the largest cases."""
    return 20_000 if any(each.interpreted for each in targets) else 300_000


def failure_of(seed, targets, kinds=KINDS):
    """None if the case passes."""
    try:
        check_call(draw_call(random.Random(seed), most_elements_for(targets), kinds), targets)
    except (Exception, pytest.fail.Exception):
        names = ",".join(target.name for target in targets)
        again = f"--first {seed} --cases 1 --targets {names} --kinds {' '.join(kinds)}"
        return f"{traceback.format_exc(-1)}python tests/fuzz.py {again}"
    return None


def main():
    known = {each.name: each for each in TARGETS if torch.cuda.device_count() or not each.on_gpu}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--targets", default=",".join(known), help="default: %(default)s")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS), help="of operator")
    args = parser.parse_args()
    if unknown := set(args.targets.split(",")) - set(known):
        parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(known)}")
    targets = [known[name] for name in args.targets.split(",")]
    if any(target.interpreted for target in targets):
        interpreter.hasten()
    check = partial(failure_of, kinds=args.kinds, targets=targets)
    failures = 0
    with multiprocessing.get_context("fork").Pool(args.jobs, torch.set_num_threads, (1,)) as pool:
        for done, failure in enumerate(pool.imap(check, range(args.first, args.first + args.cases), 16), 1):
            failures += failure is not None
            if failure or done % 1000 == 0 or done == args.cases:
                print(failure or f"{done} cases, {failures} failed", flush=True)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
