"""What is particular to the CuTe backend: compiling, the disk cache, and a DSL that is not there."""

import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import H100, needs_dsl, run_python

from torch_reduce_ops._backends import disk_cache
from torch_reduce_ops._backends.cute import compiler
from torch_reduce_ops._operators.add.cute import plan as plan_add
from torch_reduce_ops._operators.add.problem import AddProblem, add_geometry
from torch_reduce_ops._operators.reduce.cute import plan as plan_reduce
from torch_reduce_ops._operators.reduce.problem import ReduceProblem, reduce_geometry
from torch_reduce_ops._operators.reductions import REDUCTIONS, recipe_for

DEVICE = torch.device("cuda", 0)


def reduction(op, dtype, kept, *reduced):
    """`kept` and each of `reduced` are a size and a stride."""
    geometry, row = reduce_geometry([(*kept, 1)], reduced, False), REDUCTIONS[op]
    recipe = recipe_for(row.steps(2), dtype, row.result_dtype(dtype, None), geometry.length)
    return plan_reduce(ReduceProblem(DEVICE, recipe, geometry, 0, 0), H100)


def addition(dtype, right_strides, misalignments=(0, 0, 0)):
    geometry, _ = add_geometry([(256, 256, right_strides[0], 256), (256, 1, right_strides[1], 1)])
    return plan_add(AddProblem(DEVICE, dtype, geometry, misalignments))


def launches_of(plan):
    return plan.steps[0].action.launches


REDUCTION_LAYOUTS = {
    "tiny_rows": ((999, 3), (3, 1)),
    "short_rows": ((999, 16), (16, 1)),
    "short_rows_shifted": ((999, 13), (13, 1)),
    "long_rows": ((999, 1024), (1024, 1)),
    "long_rows_halves": ((999, 1024), (102, 1)),
    "long_rows_shifted + fold": ((2, 1000001), (1000001, 1)),
    "long_rows_elements": ((9, 17), (3, 999), (17, 1)),
    "columns": ((4096, 1), (8, 4096)),
    "columns_shifted + fold": ((1001, 1), (99999, 1001)),
    "columns_elements": ((99, 2), (99, 999)),
}
ADD_LAYOUTS = {
    "flat_vectors": ((256, 1), (0, 0, 0)),
    "flat_scalars": ((256, 1), (8, 0, 0)),
    "vectors": ((1, 0), (0, 0, 0)),
    "scalars": ((512, 2), (0, 0, 0)),
    "vector_tiles": ((1, 256), (0, 0, 0)),
    "tiles": ((1, 256), (8, 0, 0)),
}


@pytest.fixture
def ptx_of(tmp_path):
    from torch_reduce_ops._backends.cute.dsl.entry import compile_launch

    return lambda launch: compile_launch(launch, 90, f"--keep-ptx --dump-dir {tmp_path}").__ptx__


@needs_dsl
@pytest.mark.parametrize("op", ["vector_norm", "argmax"])
@pytest.mark.parametrize("name", REDUCTION_LAYOUTS)
def test_each_reduction_family_compiles_with_exact_arithmetic(ptx_of, name, op):
    plan = reduction(op, torch.float32, *REDUCTION_LAYOUTS[name])
    assert plan.name == name
    for launch in launches_of(plan):
        ptx = ptx_of(launch)
        assert ".target sm_90a" in ptx
        assert not re.search(r"\bfma\.|\.ftz|\.approx|\b(add|mul)\.f\d", ptx)


@needs_dsl
@pytest.mark.parametrize("name", ADD_LAYOUTS)
def test_each_add_family_compiles(ptx_of, name):
    plan = addition(torch.float16, *ADD_LAYOUTS[name])
    assert plan.name == name
    assert ("ld.global.v4" in ptx_of(launches_of(plan)[0])) == ("vector" in name)


@pytest.mark.parametrize(
    ("op", "dtype"),
    [("sum", torch.uint8), ("vector_norm", torch.float16), ("amax", torch.float32), ("sum", torch.float64)],
)
@pytest.mark.parametrize("rows", [1, 24, 4099])
def test_a_thousand_lengths_need_few_kernels(op, dtype, rows):
    rng = random.Random(0)
    lengths = [*range(1, 1001), *(int(2 ** rng.uniform(10, 24)) for _ in range(1000))]
    for layout in (lambda n: ((rows, n), (n, 1)), lambda n: ((rows, 1), (n, rows))):
        plans = [reduction(op, dtype, *layout(n)) for n in lengths]
        assert len({launch.variant for plan in plans for launch in launches_of(plan)}) <= 20


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REDUX_CACHE_DIR", str(tmp_path))
    return tmp_path / "torch_reduce_ops" / "cute"


@pytest.fixture
def compiles(cache, monkeypatch):
    """The architecture of each compile, in a process that has loaded no kernel."""
    from torch_reduce_ops._backends.cute.dsl import entry

    seen, compile_launch = [], entry.compile_launch
    monkeypatch.setattr(compiler, "_functions", {})
    monkeypatch.setattr(entry, "compile_launch", lambda *args: seen.append(args[1]) or compile_launch(*args))
    return seen


def bind_afresh(architecture=90):
    compiler._functions.clear()
    return compiler.bind(launches_of(addition(torch.float32, (256, 1)))[0], architecture)


@needs_dsl
def test_the_cache_is_keyed_by_architecture_and_toolchain(compiles, monkeypatch):
    for architecture in (90, 80, 90, 80):
        bind_afresh(architecture)
    assert compiles == [90, 80]
    monkeypatch.setattr(compiler, "_toolchain", lambda: "another")
    bind_afresh()
    assert compiles == [90, 80, 90]


@needs_dsl
@pytest.mark.parametrize("kept", [0, 10, 1000])
def test_a_truncated_file_is_replaced(compiles, cache, kept):
    bind_afresh()
    (file,) = cache.iterdir()
    file.write_bytes(file.read_bytes()[:kept])
    bind_afresh()
    bind_afresh()
    assert len(compiles) == 2


@needs_dsl
def test_a_cache_that_cannot_be_written_is_done_without(compiles, cache):
    cache.parent.touch()  # Unlike a permission, a file in the way stops root too.
    assert callable(bind_afresh())


@needs_dsl
def test_threads_compile_a_kernel_once(compiles):
    launch = launches_of(addition(torch.float32, (256, 1)))[0]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(compiler.bind, [launch] * 8, [90] * 8))
    assert len(compiles) == 1


def test_first_launches_take_turns_and_none_follows_a_failure(monkeypatch):
    monkeypatch.setattr(compiler._Function, "failure", None)
    was_locked = []
    loaded, failing, later = map(
        compiler._Function, [lambda: was_locked.append(compiler._lock.locked()), lambda: 1 / 0, lambda: None]
    )
    loaded.launch()
    with pytest.raises(ZeroDivisionError):
        failing.launch()
    with pytest.raises(RuntimeError, match="no more kernels"):
        later.launch()
    loaded.launch()
    assert was_locked == [True, False]


def test_writers_that_race_leave_a_whole_file(cache):
    versions = [bytes([n]) * 100000 for n in range(8)]

    def write_and_read(code):
        for _ in range(20):
            disk_cache.write("cute", "key", code)
            assert disk_cache.read("cute", "key") in versions

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write_and_read, versions))
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise ModuleNotFoundError('no cutlass')", "ModuleNotFoundError: no cutlass"),
        ("raise OSError('a library is missing')", "OSError: a library is missing"),
        ("__version__ = '4.6.2'", "4.7 or later, not 4.6.2"),
    ],
)
def test_a_missing_broken_or_old_dsl_gives_the_reason(tmp_path, monkeypatch, source, reason):
    (tmp_path / "cutlass.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "cutlass", None)  # So that the real one, or none, is put back.
    del sys.modules["cutlass"]
    assert reason in compiler.why_no_dsl.__wrapped__()


def test_importing_the_backend_leaves_the_dsl_alone():
    code = "import sys, torch_reduce_ops._backends.cute; print({'cutlass', 'tvm_ffi'} & set(sys.modules))"
    assert run_python(script=code).stdout == "set()\n"


SUM_UNDER_CAPTURE = """
import os, torch, torch_reduce_ops as redux
from torch_reduce_ops._backends.cute.dsl import entry
if os.environ["MAY_COMPILE"] == "no":
    entry.compile_launch = None
input, graph = torch.ones(2, 100000, device="cuda"), torch.cuda.CUDAGraph()
with redux.use_backend("cute"), torch.cuda.graph(graph):
    total = redux.sum(input, 1)
graph.replay()
assert total.tolist() == [100000] * 2
"""


@needs_dsl
@pytest.mark.gpu
def test_a_first_call_may_be_captured_and_a_second_process_finds_it_on_disk(cache):
    for may_compile in ("yes", "no"):
        run_python(script=SUM_UNDER_CAPTURE, MAY_COMPILE=may_compile)


@needs_dsl
@pytest.mark.parametrize(("version", "usable"), [(12080, False), (12090, True)])
def test_a_driver_that_is_too_old(monkeypatch, version, usable):
    from cuda.bindings import driver

    monkeypatch.setattr(driver, "cuDriverGetVersion", lambda: (0, version))
    reason = compiler.why_driver_too_old.__wrapped__()
    assert reason is None if usable else "driver 575" in reason
