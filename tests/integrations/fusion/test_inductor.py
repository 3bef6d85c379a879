import os
import runpy
from pathlib import Path

import pytest
import torch
from support import run_python

HERE = Path(__file__).parent
CHECKS = runpy.run_path(str(HERE / "checks.py"))["CHECKS"]


@pytest.mark.gpu
@pytest.mark.parametrize("check", CHECKS, ids=lambda each: each.__name__)
def test_on_a_gpu(check):
    torch.compiler.reset()
    check("cuda")


def test_in_the_interpreter(tmp_path):
    done = run_python(
        str(HERE / "interpreted.py"),
        TRITON_INTERPRET="1",
        TORCHINDUCTOR_CACHE_DIR=str(tmp_path),
        CUDA_VISIBLE_DEVICES="",
        PYTHONPATH=os.pathsep.join([str(HERE.parents[1]), os.environ.get("PYTHONPATH", "")]),
    )
    assert done.stdout.split() == [each.__name__ for each in CHECKS]


def test_a_torch_that_we_do_not_know_is_left_alone():
    run_python(
        script="""
        import sys, torch
        import torch_reduce_ops._integrations as integrations

        integrations.why_no_gpu = lambda: None
        known, torch.__version__ = torch.__version__, type(torch.__version__)("2.99.0")
        from torch._inductor import compile_fx, lowering

        assert torch.ops.redux.sum.default not in lowering.lowerings
        torch.__version__ = known
        integrations._fuse_under_inductor()
        assert torch.ops.redux.sum.default in lowering.lowerings
        """
    )
