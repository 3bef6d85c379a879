"""A long compile is announced on a terminal, once, and nowhere else."""

import sys
from threading import Timer

import pytest
from support import run_python

from torch_reduce_ops._backends import waiting


@pytest.mark.parametrize(("is_terminal", "seconds", "lines"), [(True, 0, 1), (False, 0, 0), (True, 3600, 0)])
def test_what_is_printed(monkeypatch, capsys, is_terminal, seconds, lines):
    monkeypatch.setattr(waiting, "LONG_WAIT_SECONDS", seconds)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    waiting._announce_once.cache_clear()
    timers = []
    monkeypatch.setattr(waiting, "Timer", lambda *args: timers.append(Timer(*args)) or timers[-1])
    for _ in range(2):
        with waiting.announcing_a_long_wait():
            if not seconds:  # The compile outlasts the timer.
                timers[-1].join()
        timers[-1].join()
    assert capsys.readouterr().err.count("compiling GPU kernels") == lines


def test_a_first_call_may_come_while_the_process_exits():
    script = """
        import atexit
        import torch
        from support import H100
        from torch_reduce_ops._backends.triton import launch

        class Kernel:
            arg_names = ()

        def first_call():
            launch.device_info = lambda device: H100
            step = launch.Launch(launch.Variant(Kernel, (), (), 1), 1, (), 90)
            launch.compile_side_by_side([step], torch.device("cuda", 0))
            print("went on")

        atexit.register(first_call)
    """
    assert "went on" in run_python(script=script).stdout
