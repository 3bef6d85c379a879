"""What can be checked of the cuda backend's machine code with no GPU."""

import importlib.util
import re
import subprocess
from pathlib import Path

import pytest


def test_packs_are_loaded_whole():
    """A compiler may turn a 16-byte copy into 16 loads, and no result would show it."""
    import triton

    library = importlib.util.find_spec("torch_reduce_ops._backends._cuda_kernels")
    if library is None:
        pytest.skip("the cuda backend was not built")
    tools = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"

    def dump(*options):
        command = [tools / "cuobjdump", *options, library.origin]
        return subprocess.run(command, capture_output=True, text=True, env={"PATH": str(tools)}).stdout

    names = set(re.findall(r"Function (\w+):", dump("--dump-resource-usage")))
    wanted = r"((short|long|shifted)_rows|7columns).*BFloat16.*LiftE0.*AddIf|add_units.*HalfELi8"
    kernels = dump("--dump-sass", "--function", ",".join(name for name in names if re.search(wanted, name)))
    bodies = kernels.split("Function : ")[1:]
    assert len(bodies) >= 9
    for body in bodies:
        assert len(re.findall(r"LDG\S*\.128", body)) >= 2 and "LDG.E.U8" not in body, body.split()[0]
