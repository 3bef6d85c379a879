"""Runs the checks of checks.py on a GPU or in Triton's interpreter, and tests when Inductor is patched."""

import os
import runpy
from pathlib import Path

import pytest
import torch
from support import run_python

HERE = Path(__file__).parent
CHECKS = runpy.run_path(str(HERE / "checks.py"))["CHECKS"]


@pytest.mark.gpu
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_on_a_gpu(check):
    torch.compiler.reset()
    check("cuda")


def run_program(name, *args, interpreted, cache):
    return run_python(
        str(HERE / name),
        *args,
        TRITON_INTERPRET=str(int(interpreted)),
        TORCHINDUCTOR_CACHE_DIR=str(cache),
        CUDA_VISIBLE_DEVICES="",
        PYTHONPATH=os.pathsep.join([str(HERE.parents[1]), os.environ.get("PYTHONPATH", "")]),
    ).stdout.split()


def test_in_the_interpreter(tmp_path):
    assert run_program("interpreted.py", interpreted=True, cache=tmp_path) == [
        check.__name__ for check in CHECKS
    ]


def test_no_product_is_paired_or_fused_for_sm_100(tmp_path):
    run_program("interpreted.py", str(tmp_path), interpreted=True, cache=tmp_path)
    assert run_program("for_sm_100.py", str(tmp_path), interpreted=False, cache=tmp_path) == ["FMUL", "FMUL"]


def test_importing_changes_nothing_in_the_compiler_until_an_operator_is_traced():
    run_python(
        script="""
        import torch
        torch.cuda.device_count = lambda: 1
        from torch._dynamo.guards import CheckFunctionManager
        from torch._inductor.codegen.triton import TritonKernel

        def methods():
            return CheckFunctionManager.__init__, TritonKernel.__init__, TritonKernel.reduction

        before = methods()
        import torch_reduce_ops as redux
        from torch._inductor import compile_fx, lowering

        redux.sum(torch.ones(3))
        assert methods() == before and torch.ops.redux.sum.default not in lowering.lowerings
        redux.sum(torch.ones(3, device="meta"))
        assert (torch.ops.redux.sum.default in lowering.lowerings) == bool(torch.version.cuda)
        """
    )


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
