"""Our `exp` and `log` are within 2 ulp, and the same on the CPU and a GPU."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from oracle import rows

HERE = Path(__file__).parent


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
@pytest.mark.parametrize(
    "options",
    [pytest.param(["101"], id="a sample"), pytest.param([], marks=pytest.mark.gpu, id="every input")],
)
def test_float32(options, tmp_path):
    headers = [f"-I{HERE.parents[2] / 'csrc'}", f"-I{Path(torch.__file__).parent / 'include'}"]
    flags = [
        "-std=c++17",
        "-O2",
        "-arch=sm_80",
        "--fmad=false",
        "-Xcompiler=-fopenmp,-ffp-contract=off,-march=native",
    ]
    subprocess.run(["nvcc", *flags, *headers, HERE / "elementary.cu", "-o", tmp_path / "check"], check=True)
    threads = {"OMP_NUM_THREADS": str(os.cpu_count()), "OMP_WAIT_POLICY": "passive"}
    done = subprocess.run(
        [tmp_path / "check", *options], capture_output=True, text=True, check=True, env=os.environ | threads
    )
    print(done.stdout)
    exp_error, exp_differing, log_error, log_differing = map(float, done.stdout.split())
    assert 0.5 < exp_error <= 2 and 0.5 < log_error <= 2 and exp_differing == log_differing == 0


def test_float64():
    random = np.random.default_rng(0).random(200_000)
    for ours, exact, x in ((rows.exp, np.exp, -750 * random**4), (rows.log, np.log, 1 + 1e6 * random**8)):
        expected = exact(x.astype(np.longdouble))
        assert (np.abs(ours(x) - expected) <= 2 * np.spacing(np.abs(expected.astype(float)))).all()
