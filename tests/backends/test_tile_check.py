"""On a GPU architecture that has not been tested, the tiles are checked before a call relies on them."""

from unittest import mock

import pytest
import torch
from support import ATTENTION, assert_same_bits, randn, replanning

import torch_reduce_ops as redux
from torch_reduce_ops._operators import tile_check


@pytest.fixture
def untested(target, monkeypatch, tmp_path):
    if target.backend != "triton":
        pytest.skip("only Triton has tiles")
    monkeypatch.setenv("REDUX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tile_check, "TESTED_ARCHITECTURES", ())
    monkeypatch.setattr(tile_check, "_answers", {})
    with replanning():
        yield target


def kernels(target, dtype=torch.bfloat16):
    """Returns the names of the kernels that a short product and a tall one get."""
    weight = randn(target, dtype, 512, 512)
    with replanning():
        return {redux.explain("linear", randn(target, dtype, rows, 512), weight).kernel for rows in (1, 4096)}


def test_the_check_runs_once_and_a_later_process_reads_its_answer(untested):
    with mock.patch.object(tile_check, "disagreeing_tiles", return_value=[]) as check:
        assert len(kernels(untested, torch.float32)) == 2 and check.call_count == 0
        assert len(kernels(untested)) == 2 and check.call_count == 1
        tile_check._answers.clear()
        assert len(kernels(untested)) == 2 and check.call_count == 1


def test_where_tiles_disagree_every_call_takes_the_same_one(untested):
    x = randn(untested, torch.bfloat16, 1, 2, 20, 16)
    with mock.patch.object(tile_check, "disagreeing_tiles", return_value=["matmul, some tile"]):
        with pytest.warns(RuntimeWarning, match="tiles of bfloat16 products give different bits"):
            assert len(kernels(untested)) == 1
        with pytest.warns(RuntimeWarning, match="tiles of bfloat16 attention give different bits"):
            prefilled = untested.run(ATTENTION, x, x, x, is_causal=True)
    assert_same_bits(untested.run(ATTENTION, x[:, :, -1:], x, x), prefilled[:, :, -1:])
    untested.check("linear", x[0, 0], x[0, 1])


def test_the_real_check_can_run_while_a_call_is_planned(untested):
    untested.skip_if_interpreted()
    x = randn(untested, torch.bfloat16, 1, 2, 20, 64)
    assert (
        untested.run("linear", x, x[0, 0]).isfinite().all()
        and untested.run(ATTENTION, x, x, x).isfinite().all()
    )
    assert list(tile_check._answers.values()) == [True, True]
