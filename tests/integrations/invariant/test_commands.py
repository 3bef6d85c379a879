"""`python -m torch_reduce_ops run` and `audit`."""

import sys

import pytest
from support import run_python

PATH = ":".join(sys.path)

SCRIPT = """
import sys, torch, torch_reduce_ops
print(__name__, sys.argv[1:], torch_reduce_ops.is_invariant())
torch.ones(3).logcumsumexp(0)
sys.exit(7)
"""


@pytest.mark.parametrize(
    ("command", "status", "expected"),
    [
        ("run {folder}/job.py --strict -m", 7, "__main__ ['--strict', '-m'] True"),
        ("run --strict -m job", 1, "does not vouch for aten::logcumsumexp"),
        ("run --strict --allow aten::mv --allow aten::logcumsumexp -m job", 7, "__main__ [] True"),
        ("audit -m job 1", 7, "job.py:4"),
        ("audit {folder}/missing.py", 2, "no script"),
    ],
)
def test_the_commands(tmp_path, command, status, expected):
    (tmp_path / "job.py").write_text(SCRIPT)
    arguments = command.format(folder=tmp_path).split()
    done = run_python("-m", "torch_reduce_ops", *arguments, check=False, PYTHONPATH=f"{tmp_path}:{PATH}")
    assert done.returncode == status and expected in done.stdout + done.stderr


LIKE_PYTHON = """
import os, pickle, sys, threading
os.environ["OMP_NUM_THREADS"] = "1"
import torch

class Last:
    def __del__(self, x=torch.ones(4), write=os.write):
        write(1, b"%d" % x.mean())

def after_the_body():
    threading.main_thread().join()
    print(type(pickle.loads(pickle.dumps(last))), flush=True)

last = Last()
threading.Thread(target=after_the_body).start()
print(__file__, __name__, __spec__ and __spec__.name, sys.argv, sys.path[0], torch.get_num_threads())
print(sys.flags.quiet, sys.flags.dont_write_bytecode, sys.warnoptions, flush=True)
"""


@pytest.mark.parametrize(
    ("options", "job"), [("-m", "job.py 1"), ("-W ignore -qBm", "-m job 1")], ids=["script", "module"]
)
def test_run_is_like_python(tmp_path, options, job):
    (tmp_path / "job.py").write_text(LIKE_PYTHON)
    plain, ours = (
        run_python(*command.split(), cwd=tmp_path, PYTHONPATH=PATH, MKL_NUM_THREADS=None)
        for command in (
            f"{options.removesuffix('m').rstrip('-')} {job}",
            f"{options} torch_reduce_ops run {job}",
        )
    )
    assert (ours.stdout, ours.stderr) == (plain.stdout, plain.stderr) and "__main__.Last" in ours.stdout
