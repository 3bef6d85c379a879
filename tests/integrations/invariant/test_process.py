"""A fork, Ctrl-C or the end of the process never finds the switch halfway."""

import signal

from support import run_python

HEAD = """
        import itertools, os, signal, sys, threading, torch, torch_reduce_ops as redux

        x = torch.randn(3000)
        plain, ours = x.cumsum(0), redux.cumsum(x, 0)

        def is_consistent():
            covered = redux.is_invariant()
            has_fast_path = torch.backends.mha.get_fastpath_enabled()
            return torch.equal(x.cumsum(0), ours if covered else plain) and has_fast_path != covered
"""


def test_a_fork_while_another_thread_enters_and_leaves():
    script = """
        def toggle():
            while not done.is_set():
                with redux.invariant():
                    pass

        sys.setswitchinterval(1e-5)
        done, statuses = threading.Event(), []
        threading.Thread(target=toggle).start()
        while len(statuses) < 20 and not any(statuses):
            if (child := os.fork()) == 0:
                signal.alarm(30)
                was_consistent = is_consistent()
                with redux.invariant():
                    os._exit(not (was_consistent and is_consistent()))
            statuses.append(os.waitpid(child, 0)[1])
        done.set()
        assert not any(statuses), statuses
    """
    run_python(script=HEAD + script, OMP_NUM_THREADS="1")


def test_ctrl_c_at_any_step_of_entering_or_leaving():
    script = """
        def interrupted_at(step):
            steps = itertools.count()

            def trace(frame, event, argument):
                if not any(part in frame.f_code.co_filename for part in ("_integrations/switch", "swap.py")):
                    return None
                # Nothing can guard the first lines of a function, which come before its `try`.
                is_guarded = frame.f_code.co_name not in ("set_request", "enter")
                if event == "line" and is_guarded and next(steps) == step:
                    raise KeyboardInterrupt
                return trace

            scope = redux.invariant()
            sys.settrace(trace)
            try:
                with scope:
                    pass
            except KeyboardInterrupt:
                return True
            finally:
                sys.settrace(None)

        redux.invariant()(is_consistent)()
        for step in itertools.count(0, 3):
            if not interrupted_at(step):
                break
            assert not redux.is_invariant() and is_consistent(), step
        assert step > 30 and redux.invariant()(is_consistent)()
    """
    run_python(script=HEAD + script)


def test_a_destructor_may_compute_while_the_process_ends():
    script = """
        class Last:
            def __del__(self, x=torch.ones(4), write=os.write):
                write(1, b"%d" % x.mean())

        last = Last()
        redux.set_invariant(True)
    """
    done = run_python(script=HEAD + script)
    assert (done.stdout, done.stderr) == ("1", "")


def test_the_process_may_end_while_a_daemon_thread_computes():
    script = """
        def work():
            while True:
                torch.ones(3, 3, requires_grad=True).softmax(0).mean().backward()
                started.set()

        started = threading.Event()
        redux.set_invariant(True)
        threading.Thread(target=work, daemon=True).start()
        started.wait()
        print("finished", flush=True)
    """
    done = run_python(script=HEAD + script, check=False)
    assert "finished" in done.stdout and "Could not find schema" not in done.stderr
    assert done.returncode != -signal.SIGSEGV


def test_numbers_are_still_operands_after_leaving_without_the_cpp_runtime():
    script = """
        import torch
        torch.__version__ += ".other"
        import torch_reduce_ops as redux

        x = torch.randn(5)

        def compute():
            return torch.stack([x + 1e-5, 2 - x, x // 0.3, x % 2, x.clone().sub_(1)])

        expected = compute()
        with redux.invariant():
            pass
        assert torch.equal(compute(), expected)
    """
    run_python(script=script)
