"""`python -m benchmarks.families`, with the real planners and a stand-in for the GPU."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from support import run_python

pytestmark = pytest.mark.skipif(
    find_spec("torch_reduce_ops._backends._cuda_kernels") is None, reason="the cuda backend was not built"
)

# The strided kernel takes twice as long as any family but `tiny_rows`, and gives other bits for int32.
SCRIPT = """
    import sys
    import torch
    from benchmarks import families
    from torch_reduce_ops._backends import cuda
    from torch_reduce_ops._backends.gpu import DeviceInfo

    def execute(program, device, buffers):
        buffers["out"].fill_(program.name.startswith("strided") and buffers["input"].dtype == torch.int32)

    def microseconds(calls):
        program = calls[0].args[0]
        return 2.0 if program.name.startswith(("strided", "tiny_rows")) else 1.0

    cuda.why_not, cuda._query = lambda device: None, lambda device: DeviceInfo(132, 90, 50 << 20, 8)
    families.execute, families.gpu_microseconds = execute, microseconds
    families.release_memory, families.copies_to_rotate = lambda: None, lambda input_bytes: 2
    seconds, *wanted = sys.argv[1:]
    sys.exit(not families.report(families.reduction_cases(wanted, 0), torch.device("cpu"), float(seconds)))
"""


def run(seconds, *cases):
    return run_python(seconds, *cases, script=SCRIPT, check=False, PYTHONPATH=str(Path(__file__).parents[1]))


def test_prints_the_gain_of_each_family():
    cases = "sum f32 99x[3]", "argmax f32 9x[8]", "or i64 [2]x64", "any bool [9]x64", "sum f32 [9000]x64"
    done = run("600", *cases, "add f16 4x4")
    assert done.returncode == 0, done.stderr
    rows = [line.split(" | ") for line in done.stdout.splitlines()[2:5]]
    assert [(*row[:3], row[-1]) for row in rows] == [
        ("| tiny_rows", "1", "1.00", "NO |"),
        ("| short_rows", "1", "2.00", "yes |"),
        ("| columns", "2", "2.00", "yes |"),
    ]
    assert "1 of 5 cases were left out, because the planner picks the strided kernel" in done.stdout


def test_fails_if_the_bits_differ():
    done = run("600", "amax i32 9x[8]")
    assert done.returncode == 1 and "THE BITS DIFFER on ['amax i32 9x[8]']" in done.stdout


def test_stops_at_the_deadline():
    assert "34 of 34 cases were left out, because time ran out" in run("0", "sum").stdout
