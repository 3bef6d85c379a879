"""Results published by the PyTorch contributors, in test/python_native/test_inner_tree_order.py."""

import csv
import hashlib
import math
from pathlib import Path

import oracle
import pytest
import torch

with open(Path(__file__).parents[1] / "data" / "pytorch_inner_tree_digests.csv") as file:
    CASES = list(csv.DictReader(file))

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(list(case.values())[:4]))


def published_input(case):
    rows, length = int(case["rows"]), int(case["length"])
    i = torch.arange(rows * length, dtype=torch.float64).view(rows, length)
    v = (i % 29 - 14) * (1 / 29) + (i % 7 - 3) * (1 / 13) + (i % 4093 - 2046) * (1 / 4093) * 0.25
    if case["op"] == "prod":
        v = 1 + v * (1 / max(8, math.sqrt(length)))
    return v.to(getattr(torch, case["dtype"]))


def digest(result):
    return hashlib.sha256(result.cpu().view(torch.uint8).numpy().tobytes()).hexdigest()[:16]


@each_case
def test_backend(target, case):
    assert digest(target.run(case["op"], published_input(case).to(target.device), 1)) == case["digest"]


@each_case
def test_oracle(case):
    assert digest(oracle.reduce(case["op"], published_input(case), 1)) == case["digest"]
