"""The warp, block and cluster reductions of csrc/cuda/collectives/, run by the kernel in collectives.cu."""

import ctypes
import shutil
import subprocess
from functools import reduce
from pathlib import Path

import oracle
import pytest
import torch
from samples import sample
from support import assert_same_bits

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("collectives") / "collectives.so"
    headers = [f"-I{HERE.parents[1] / 'csrc'}", f"-I{Path(torch.__file__).parent / 'include'}"]
    options = ["-std=c++17", "-arch=sm_90", "--expt-relaxed-constexpr", "--shared", "-Xcompiler=-fPIC"]
    subprocess.run(["nvcc", *options, *headers, HERE / "collectives.cu", "-o", path], check=True)
    return ctypes.CDLL(str(path))


def test_they_compile(library):
    assert library.run


@pytest.mark.gpu
def test_every_thread_gets_the_total_in_the_fixed_order(library):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs clusters")
    for blocks, warps, per_chunk in [
        (1, 1, 1),
        (1, 5, 8),
        (1, 32, 32),
        (1, 11, 4),
        (2, 3, 8),
        (8, 32, 8),
        (7, 9, 8),
    ]:
        row = sample("sum", torch.float32, (blocks * warps * 32,)).cuda()
        totals = torch.empty_like(row)
        row_address, totals_address = ctypes.c_void_p(row.data_ptr()), ctypes.c_void_p(totals.data_ptr())
        assert not library.run(row_address, totals_address, blocks, warps, per_chunk)
        expected = reduce(torch.add, [oracle.expected("sum", chunk) for chunk in row.split(32 * per_chunk)])
        assert_same_bits(totals, expected.expand(len(row)), (blocks, warps, per_chunk))
