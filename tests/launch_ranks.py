"""Starts a program of integrations/ranks/ on several processes."""

import faulthandler
import multiprocessing
import os
import runpy
import sys
import time

import torch
from support import LOOPBACK, skip_if_quick

# Imports take half of a rank's time, so the ranks are forked from a server that has already imported
# torch and transformers. CUDA does not work in a forked process, so with a GPU each rank starts afresh.
_processes = multiprocessing.get_context("spawn" if torch.cuda.device_count() else "forkserver")
multiprocessing.set_forkserver_preload(["torch._dynamo", "transformers.models.llama.modeling_llama"])


def _run_rank(program, arguments, rank, count, log):
    """Runs the program as `python -m` would, in a rank's own process. Errors go to the file `log`."""
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    faulthandler.enable()
    os.environ.update(LOOPBACK, RANK=str(rank), WORLD_SIZE=str(count), LOCAL_RANK="0")
    torch.set_num_threads(1)  # torch is already imported, so OMP_NUM_THREADS comes too late.
    sys.argv[1:] = arguments
    runpy.run_module(f"integrations.ranks.{program}", run_name="__main__", alter_sys=True)


def on_ranks(program, count, backend, device, folder):
    """Runs ranks/<program>.py in `count` processes, and fails with their errors if any of them fails."""
    skip_if_quick()
    arguments = [backend, device, str(folder / "store")]
    logs = [folder / f"rank-{rank}.log" for rank in range(count)]
    ranks = [
        _processes.Process(target=_run_rank, args=(program, arguments, rank, count, log))
        for rank, log in enumerate(logs)
    ]
    try:
        for process in ranks:
            process.start()
        deadline = time.monotonic() + 600
        for process in ranks:
            process.join(timeout=max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in ranks]
    finally:
        for process in ranks:
            if process.is_alive():
                process.kill()
    assert codes == [0] * count, "\n".join(log.read_text()[-2500:] for log in logs if log.exists())
