import sys
import threading
from functools import partial
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from support import replanning, run_python, watching

import torch_reduce_ops as redux
from torch_reduce_ops._backends import NAMES, backend, gpu
from torch_reduce_ops._core.program import Program
from torch_reduce_ops._runtime.rules import OPERATORS


def chosen(device="cpu"):
    return redux.explain("sum", torch.ones(4, 8, device=device), dim=1).backend


def test_the_compiled_backend_is_the_default(device):
    assert chosen(device) == device
    assert {device, "reference"} <= set(redux.available_backends())


@pytest.mark.parametrize(
    ("value", "expected"),
    [("", "cpu"), (" Auto ", "cpu"), ("REFERENCE", "reference"), ("cuda, reference ,cpu", "reference")],
)
def test_the_variable_is_read_on_each_call(monkeypatch, value, expected):
    assert chosen() == "cpu"
    monkeypatch.setenv("REDUX_BACKEND", value)
    assert chosen() == expected


def test_an_unknown_name(monkeypatch):
    with pytest.raises(ValueError, match=r"'cdua'.*cuda.*reference"), redux.use_backend("cpu,cdua"):
        pass
    monkeypatch.setenv("REDUX_BACKEND", "fast")
    with pytest.raises(ValueError, match=r"'fast'.*cuda.*reference"):
        torch.ops.redux.sum(torch.ones(3))


@pytest.mark.parametrize("size", [3, 0])
def test_an_override_never_falls_back(size):
    with redux.use_backend("cuda"), pytest.raises(RuntimeError, match="cuda: takes only CUDA tensors"):
        redux.sum(torch.ones(size))


def test_use_backend_nests_and_wins_over_the_variable(monkeypatch):
    monkeypatch.setenv("REDUX_BACKEND", "reference")
    with redux.use_backend("cpu"):
        with pytest.raises(KeyError), redux.use_backend("reference"):
            assert chosen() == "reference"
            raise KeyError
        assert chosen() == "cpu"
    with redux.use_backend("auto"):
        assert chosen() == "cpu"
    assert chosen() == "reference"


def test_use_backend_keeps_to_its_thread():
    seen = []
    with redux.use_backend("reference"):
        thread = threading.Thread(target=lambda: seen.append(chosen()))
        thread.start()
        thread.join()
    assert seen == ["cpu"]


def test_use_backend_reaches_a_backward(device):
    bias = torch.ones(4, device=device, requires_grad=True)
    loss = redux.add(torch.ones(3, 4, device=device), bias).sum()
    other = "cpu" if device == "cuda" else "cuda"
    with redux.use_backend(other), pytest.raises(RuntimeError, match="takes only"):
        loss.backward()


def test_use_backend_leaks_and_loses_no_reference():
    name = "".join(["refer", "ence"])
    before = sys.getrefcount(name)
    for _ in range(100):
        with redux.use_backend(name):
            pass
    assert sys.getrefcount(name) == before


def test_explain_runs_no_kernel():
    with watching("sum") as ran:
        assert chosen() == "cpu" and not ran
        redux.sum(torch.ones(4, 8), 1)
    assert ran == ["cpu"]


BROKEN_CPU = """
    import pytest, torch, torch_reduce_ops as redux
    from torch_reduce_ops._core.program import Program
    from torch_reduce_ops._operators.add import cpu

    def fail(*tensors):
        raise OSError("no Python.h")

    real = cpu.plan
    cpu.plan = lambda problem: Program.of_one_step("broken", fail)
    x = torch.ones(3)
"""


def test_the_selector_passes_over_a_backend_that_fails_when_it_runs():
    run_python(
        script=BROKEN_CPU
        + """
    with pytest.warns(RuntimeWarning, match="cpu backend failed.*no Python.h"):
        assert redux.add(x, x, out=x).tolist() == [2, 2, 2]
    why = redux.explain("add", x, x, out=x)
    assert why.backend == "reference" and "no Python.h" in why.rejected["cpu"]
    with redux.use_backend("cpu,reference"), pytest.raises(OSError):
        redux.add(x, x)
    """
    )


def test_a_backend_is_not_blamed_if_the_next_one_fails_too():
    def fail(*tensors):
        raise OSError("the disk is full")

    broken = dict.fromkeys(("cpu", "reference"), lambda problem: Program.of_one_step("broken", fail))
    x = torch.ones(3)
    with replanning(), mock.patch.object(OPERATORS["add"], "kernels", broken):
        with pytest.raises(OSError, match="the disk is full"):
            redux.add(x, x)
        assert redux.explain("add", x, x).backend == "cpu"


def test_a_failure_costs_the_backend_no_other_call():
    run_python(
        script=BROKEN_CPU
        + """
    with pytest.warns(RuntimeWarning, match="cpu backend failed"):
        redux.add(x, x)
    cpu.plan = real
    assert redux.explain("add", x, x).backend == "reference"
    assert redux.explain("add", x.half(), x.half()).backend == "cpu"
    assert redux.explain("linear", x, x).backend == redux.explain("sum", x).backend == "cpu"
    """
    )


@pytest.mark.gpu
def test_a_transposed_add_when_triton_cannot_build_its_launcher(tmp_path):
    run_python(
        script="""
        import sys, torch, torch_reduce_ops as redux
        sys.modules["cutlass"] = None
        x = torch.randn(2048, 2048, device="cuda")
        assert torch.equal(redux.add(x, x.t()), x + x.t())
        assert redux.explain("add", x, x.t()).backend == "cuda"
        """,
        CC="false",
        TRITON_CACHE_DIR=str(tmp_path),
    )


@pytest.mark.parametrize(
    ("hip", "advice"), [("7.0", "ROCm"), (None, "needs sm_80 or later, and this GPU is sm_75")]
)
def test_no_install_is_advised_where_none_would_help(monkeypatch, hip, advice):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.version, "cuda", None if hip else "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(gpu, "device_info", lambda device: gpu.DeviceInfo(40, 75, 4 << 20))
    for name in ("triton", "cute"):
        assert advice in backend(name).why_not(torch.device("cuda", 0))


def test_explain_gives_a_reason_for_every_other_backend():
    explanation = redux.explain("add", torch.ones(3), torch.ones(3))
    assert set(explanation.rejected) == set(NAMES) - {"cpu"}
    lines = str(explanation).splitlines()
    assert lines[0].split() == ["cpu", "chosen", explanation.kernel]
    assert len(lines) == len(NAMES)
    with pytest.raises(ValueError, match=r"'total'.*sum"):
        redux.explain("total", torch.ones(3))


def test_only_layouts_that_do_not_collapse_are_copied():
    def copies(input, dim):
        return "copy" in redux.explain("sum", input, dim=dim).kernel

    block = torch.ones(6, 8, 10, 32)
    assert not copies(block[::2, ::3, ::4, 0], 1)
    assert not copies(block, (0, 2, 3))
    assert not copies(block.transpose(0, 1)[..., 0], 2)
    assert copies(block[::2, ::3, ::4], 3)


def test_import_loads_no_compiler_and_leaves_cuda_alone():
    run_python(
        script="""
        import sys, torch, torch_reduce_ops
        assert not {"triton", "cutlass", "torch._dynamo", "sympy"} & set(sys.modules)
        assert not torch.cuda.is_initialized()
        """
    )


@pytest.mark.gpu
def test_a_large_transposed_add_goes_to_a_jit_backend():
    large, small = (torch.empty(side, side, dtype=torch.float16, device="cuda") for side in (2048, 64))
    fastest = "cute" if "cute" in redux.available_backends() else "triton"
    assert redux.explain("add", large, large.t()).backend == fastest
    assert (
        redux.explain("add", large, large).backend == redux.explain("add", small, small.t()).backend == "cuda"
    )


@pytest.mark.gpu
def test_a_child_forked_after_import_can_use_cuda():
    run_python(
        script="""
        import os, torch, torch_reduce_ops
        if os.fork() == 0:
            os._exit(int(torch_reduce_ops.sum(torch.ones(5, device="cuda")).item() != 5))
        assert os.wait()[1] == 0
        """
    )


def test_the_main_job_passes():
    output = run_python("-m", "torch_reduce_ops").stdout
    assert output.count("right") == 4 and "0 of 100000" in output and all(name in output for name in NAMES)


def test_the_main_job_fails_on_a_wrong_result():
    done = run_python(
        script="""
        import sys, torch_reduce_ops.__main__ as job
        from torch_reduce_ops._backends import reference
        reference._COMBINE[reference.Combine.OR] = reference.torch.bitwise_xor
        sys.exit(job.main())
        """,
        check=False,
    )
    assert done.returncode == 1 and "WRONG" in done.stdout


def test_an_operator_lists_only_backends_that_have_a_module_for_it():
    for op in OPERATORS.values():
        modules = [plan.args[0] for plan in op.kernels.values() if isinstance(plan, partial)]
        assert all(find_spec(module) for module in modules), op.name
    assert redux.explain("sum", torch.ones(3)).rejected["cublaslt"] == "has no kernel for sum"
