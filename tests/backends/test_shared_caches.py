"""Processes that share a cache of compiled kernels, or die while they fill it. Needs no GPU."""

import textwrap

import pytest
from support import needs_dsl, run_python

# Each defines `get`, which compiles an add or finds it on disk.
GETTERS = {
    "triton": """
        from backends.triton_compiles import cached_add_binary as get
        """,
    "cute": """
        from backends.test_cute import bind_afresh as get, compiler

        assert compiler.why_no_dsl() is None
        """,
}
PROCESSES = """
    def exit_codes(*jobs):
        processes = [forking.Process(target=job, daemon=True) for job in jobs]
        for process in processes:
            process.start()
        for process in processes:
            process.join(240)
        return [process.exitcode for process in processes]

    def die_on_storing():
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        get()

    def get_together():
        together.wait()
        assert get()

    forking = multiprocessing.get_context("fork")
    together = forking.Barrier(8)
    assert exit_codes(die_on_storing) == [-signal.SIGKILL]
    assert exit_codes(*[get_together] * 8) == [0] * 8
    # It lives only if it stores nothing.
    assert exit_codes(die_on_storing) == [0]
    """


@pytest.mark.parametrize("backend", ["triton", pytest.param("cute", marks=needs_dsl)])
@pytest.mark.slow
def test_one_dies_while_it_compiles_and_then_eight_start_at_once(backend, tmp_path):
    parts = "import multiprocessing, os, signal", GETTERS[backend], PROCESSES
    run_python(
        script="\n".join(map(textwrap.dedent, parts)),
        TRITON_INTERPRET="0",
        TRITON_CACHE_DIR=str(tmp_path),
        REDUX_CACHE_DIR=str(tmp_path),
    )
