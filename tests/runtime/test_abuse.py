"""Long runs, many threads, exhausted memory and extreme shapes."""

import gc
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import oracle
import pytest
import torch
from samples import sample
from support import assert_same_bits, needs_dsl, run_python

import torch_reduce_ops as redux
from torch_reduce_ops._runtime.plans import PLANS_KEPT


def test_eight_threads_with_their_own_streams_and_backends(device):
    backends = (
        [name for name in redux.available_backends() if name not in ("cpu", "cublaslt")]
        if device == "cuda"
        else ["cpu", "reference"]
    )
    inputs = [sample("sum", torch.float32, (3, 70000 + 8 * each)).to(device) for each in range(8)]

    def work(backend, input):
        stream = torch.cuda.Stream() if device == "cuda" else None
        if stream:
            stream.wait_stream(torch.cuda.default_stream())
        with redux.use_backend(backend), torch.cuda.stream(stream) if stream else nullcontext():
            totals = [redux.sum(redux.add(input, input), 1) for _ in range(30)]
            return redux.explain("sum", input, 1).backend, torch.stack(totals).cpu()

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, itertools.cycle(backends), inputs))
    for (ran, totals), backend, input in zip(results, itertools.cycle(backends), inputs):
        assert ran == backend
        assert_same_bits(totals, oracle.expected("sum", input * 2, 1).expand(30, 3))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", pytest.param("cute", marks=needs_dsl)])
def test_threads_that_race_to_a_first_launch(backend):
    run_python(
        script="""
        import faulthandler, threading, torch, torch_reduce_ops as redux
        from concurrent.futures import ThreadPoolExecutor

        faulthandler.dump_traceback_later(120, exit=True)
        x, together = torch.ones(8, 1024, device="cuda"), threading.Barrier(8)

        def work(op):
            together.wait()
            return op(x, 1)[0].item()

        with ThreadPoolExecutor(8) as pool:
            for op, expected in ((redux.sum, 1024), (redux.amax, 1), (redux.argmax, 0)):
                assert list(pool.map(work, [op] * 8)) == [expected] * 8
        """,
        REDUX_BACKEND=backend,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton", pytest.param("cute", marks=needs_dsl)])
def test_out_of_memory_raises_and_the_next_call_works(backend):
    one = torch.ones(1, dtype=torch.float64, device="cuda")
    with redux.use_backend(backend):
        for _ in range(2):
            with pytest.raises(torch.OutOfMemoryError):
                redux.sum(one.expand(2**37, 2), 1)
        assert redux.sum(one.expand(3, 2), 1).tolist() == [2, 2, 2]


@pytest.mark.gpu
def test_too_many_elements_for_a_gpu_are_refused():
    vast = torch.ones(1, device="cuda").expand(2**38 + 1)
    for call in (redux.sum, lambda x: redux.add(x, x)):
        with pytest.raises(RuntimeError, match=r"at most 2\^38 elements"):
            call(vast)


@pytest.mark.slow
def test_memory_is_flat_over_changing_shapes(device):
    flat = torch.ones(1 << 17, device=device)

    def blocks_after(steps):
        for step in steps:
            input = flat.as_strided((2, 1 + step % 300), (step, 1))
            redux.sum(redux.add(input, input[0]), 0)
            redux.amax(input, 1)
        gc.collect()
        return sys.getallocatedblocks(), torch.cuda.memory_allocated() if device == "cuda" else 0

    before = blocks_after(range(2 * PLANS_KEPT))
    after = blocks_after(range(10_000, 44_000))
    assert after[0] - before[0] < 5000 and after[1] <= before[1]


def test_25_dims(target):
    shape = [2, 1] * 12 + [3]
    order = torch.randperm(25).tolist()
    x = sample("sum", torch.float32, shape).to(target.device)
    for input in (x, x.permute(order)):
        target.check("sum", input, dim=list(range(0, 25, 3)), keepdim=True)
    target.check("add", x, x.transpose(0, 22).transpose(4, 10)[..., :1])


def test_more_than_64_dims_are_refused():
    with pytest.raises(RuntimeError, match="up to 64 dims"):
        redux.sum(torch.ones([1] * 65))


@pytest.mark.parametrize("op", ["add", "sum", "argmax", "vector_norm"])
def test_private_operators_check_their_arguments_too(op):
    x, buffer = torch.ones(4, 4), torch.zeros(64, dtype=torch.int64 if op == "argmax" else torch.float32)
    into = getattr(torch.ops.redux, f"_{op}_into")
    arguments = {"add": (x, x), "vector_norm": (x, 2, [0])}.get(op, (x, 0))
    for out in (
        buffer[:2],
        buffer[:4].view(torch.int16)[:4],
        buffer[:1].expand((4, 4) if op == "add" else 4),
    ):
        with pytest.raises(RuntimeError, match="out"):
            into(out, *arguments)
    assert not buffer.any()


def test_a_library_that_cannot_load_warns_once_with_the_fix(tmp_path):
    (tmp_path / "_cpu_kernels.abi3.so").write_bytes(b"not a library")
    done = run_python(
        str(tmp_path),
        script="""
        import sys, torch, torch_reduce_ops as redux
        redux._backends.__path__.insert(0, sys.argv[1])
        assert [redux.sum(torch.ones(n)) for n in (2, 3)] == [2, 3]
        assert "cpu" not in redux.available_backends()
        """,
    )
    assert done.stderr.count("failed to load") == 1 and "pip install" in done.stderr
