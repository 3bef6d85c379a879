"""Compiling and caching. The contract suite covers the results."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from samples import OPS_AND_DTYPES
from support import H100, name_of, problem_of, run_python

from torch_reduce_ops._operators.reduce.triton import plan

ONE_SUM = """
    import torch, torch_reduce_ops as redux
    assert redux.sum(torch.ones(3, 100000, device="cuda"), 1).tolist() == [100000] * 3
"""


def test_every_family_compiles_for_sm_90():
    assert "fold_kernel" in run_python("-m", "backends.triton_compiles", TRITON_INTERPRET="0").stderr


@pytest.mark.parametrize(("op", "dtype"), OPS_AND_DTYPES[::7], ids=name_of)
def test_many_lengths_need_few_kernels(op, dtype):
    variants = set()
    for length in [*range(1, 1001), *range(1001, 3_000_000, 9973), *(2**power for power in range(10, 22))]:
        input = (64, length), (length, 1), dtype, torch.device("cpu"), 0
        variants |= {launch.variant for launch, _ in plan(problem_of(op, input, dim=1), H100).steps}
    assert len(variants) <= 20


@pytest.mark.parametrize("fault", ["None", "type(sys)('triton')"], ids=["missing", "broken"])
def test_without_triton_the_rest_works(fault):
    run_python(
        script=f"""
        import sys, torch, torch_reduce_ops as redux
        # First, since torch itself looks for triton when it initializes CUDA.
        x = torch.ones(3, device="cuda" if torch.cuda.is_available() else "cpu")
        sys.modules["triton"] = {fault}
        assert "triton" not in redux.available_backends()
        assert "cannot be imported" in redux.explain("sum", x).rejected["triton"]
        assert redux.sum(x) == 3
        """
    )


@pytest.mark.gpu
def test_the_disk_cache(tmp_path):
    def run(_=None, folder=tmp_path):
        run_python(script=ONE_SUM, REDUX_BACKEND="triton", TRITON_CACHE_DIR=str(folder))

    def compiled():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*.cubin")}

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(3)))
    first = compiled()
    assert len(first) == 2
    with ThreadPoolExecutor(2) as pool:
        # Nothing can be written below a file.
        list(pool.map(run, range(2), [tmp_path, next(iter(first)) / "below"]))
    assert compiled() == first


def test_a_damaged_or_unwritable_cache(tmp_path):
    run_python(
        script="""
        import os, pathlib
        from backends.triton_compiles import cached_add_binary as get

        folder, binary = pathlib.Path(os.environ["TRITON_CACHE_DIR"]), get()
        for pattern in ("*.cubin", "add_kernel.json", "__grp__*"):
            (path,) = folder.glob(f"*/{pattern}")
            size = path.stat().st_size
            for kept in (0, size - 1):
                os.truncate(path, kept)
                assert get() == binary
            assert path.stat().st_size == size or pattern == "__grp__*"
        os.environ["TRITON_CACHE_DIR"] = str(path / "below")
        assert get() == binary and os.environ["TRITON_CACHE_DIR"] == str(path / "below")
        """,
        TRITON_INTERPRET="0",
        TRITON_CACHE_DIR=str(tmp_path),
    )
