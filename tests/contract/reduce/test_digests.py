"""Pinned results.

pytorch_inner_tree_digests.csv was published by the PyTorch contributors, in
test/python_native/test_inner_tree_order.py. own_digests.csv pins every ordered operator of this
package, on values whose sum shows the order and the size of a chunk.
"""

import csv
import hashlib
import math
from pathlib import Path

import oracle
import pytest
import torch


def cases_in(name):
    with open(Path(__file__).parents[2] / "data" / name) as file:
        return list(csv.DictReader(file))


CASES, OWN_CASES = cases_in("pytorch_inner_tree_digests.csv"), cases_in("own_digests.csv")
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(list(case.values())[:4]))


def published_input(case):
    rows, length = int(case["rows"]), int(case["length"])
    i = torch.arange(rows * length, dtype=torch.float64).view(rows, length)
    v = (i % 29 - 14) * (1 / 29) + (i % 7 - 3) * (1 / 13) + (i % 4093 - 2046) * (1 / 4093) * 0.25
    if case["op"] == "prod":
        v = 1 + v * (1 / max(8, math.sqrt(length)))
    return oracle.common.convert(v, getattr(torch, case["dtype"]))


def own_call(case):
    """Made without random numbers, which a release of torch could change."""
    i = torch.arange(16 * 41000).view(16, -1)
    mixed = (i * i % 1000003 * 7919 + i) % 1000003
    v = (mixed % 251 - 125).double() / (7 << mixed % 13)
    if case["op"] == "prod":
        v = 1 + v / 8192
    elif case["op"] == "nansum":
        v[mixed % 97 == 0] = math.nan
    options = {
        "dim": 1,
        "dtype": getattr(torch, case["result"]),
        **({"ord": int(case["ord"])} if case["ord"] else {}),
    }
    return oracle.common.convert(v, getattr(torch, case["dtype"])), options


def digest(result):
    return hashlib.sha256(result.cpu().view(torch.uint8).numpy().tobytes()).hexdigest()[:16]


@each_case
def test_backend(target, case):
    assert digest(target.run(case["op"], published_input(case).to(target.device), 1)) == case["digest"]


@pytest.mark.parametrize("case", OWN_CASES, ids=lambda case: "-".join(list(case.values())[:4]))
def test_every_ordered_operator(target, case):
    target.skip_if_interpreted()
    input, options = own_call(case)
    assert digest(target.run(case["op"], input.to(target.device), **options)) == case["digest"]


@each_case
def test_oracle(case):
    assert digest(oracle.expected(case["op"], published_input(case), 1)) == case["digest"]
