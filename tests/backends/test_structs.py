"""Python packs structs for C++ by position. A compiler checks here that the two agree on every field."""

import importlib
import re
import shutil
import subprocess
import typing
from enum import IntEnum
from pathlib import Path

import pytest
import torch

from torch_reduce_ops import _operators
from torch_reduce_ops._backends.native import MIRRORS, SCALAR_CODES

CSRC = Path(__file__).parents[2] / "csrc"
pytestmark = pytest.mark.skipif(shutil.which("c++") is None, reason="needs a C++ compiler")

for path in sorted(Path(_operators.__file__).parent.rglob("*.py")):
    if "@mirrors" in path.read_text():
        parts = path.relative_to(_operators.__path__[0]).with_suffix("").parts
        importlib.import_module(".".join([_operators.__name__, *parts]).removesuffix(".__init__"))


def scalar_name(dtype):
    letters = "BF" if dtype == torch.bfloat16 else "F" if dtype.is_floating_point else "UI"[dtype.is_signed]
    return f"{letters}{8 * dtype.itemsize}"


def enum_checks(cpp, values):
    cases = " ".join(f"case {cpp}::k{name}:" for name in values)
    yield f"switch ({cpp}{{}}) {{ {cases} break; }}"
    yield from (f"static_assert(int({cpp}::k{name}) == {value});" for name, value in values.items())


def checks(cpp, python):
    """Statements that compile only if the C++ type is laid out as the Python one is packed."""
    if python is torch.dtype:
        yield from enum_checks(cpp, {scalar_name(dtype): code for dtype, code in SCALAR_CODES.items()})
    elif python is float:
        yield f"static_assert(std::is_same_v<{cpp}, double>);"
    elif typing.get_origin(python) is tuple:
        yield f"static_assert(std::is_array_v<{cpp}>);"
        yield from checks(f"std::remove_extent_t<{cpp}>", typing.get_args(python)[0])
    elif issubclass(python, IntEnum):
        yield from enum_checks(cpp, {each.name.title().replace("_", ""): each.value for each in python})
    elif issubclass(python, tuple):
        end = "0"
        for name, field in typing.get_type_hints(python).items():
            yield f'static_assert(offsetof({cpp}, {name}) == {end}, "{python.__name__}.{name}");'
            yield from checks(f"decltype({cpp}::{name})", field)
            end = f"offsetof({cpp}, {name}) + sizeof({cpp}::{name})"
        yield f'static_assert(sizeof({cpp}) == {end}, "{python.__name__} lacks a field");'
    else:
        yield f"static_assert(std::is_integral_v<{cpp}> && sizeof({cpp}) == 8);"


def complaints(python, header):
    cpp = f"redux::{header.split('/')[0]}::{python.__name__}"
    source = f'#include <cstddef>\n#include <type_traits>\n#include "{header}"\n'
    source += "void check() {\n" + "\n".join(checks(cpp, python)) + "}"
    command = ["c++", "-std=c++17", "-fsyntax-only", "-Werror=switch", f"-I{CSRC}", "-xc++", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True).stderr


@pytest.mark.parametrize("struct", MIRRORS, ids=lambda struct: f"{MIRRORS[struct]}:{struct.__name__}")
def test_python_and_cpp_agree(struct):
    assert complaints(struct, MIRRORS[struct]) == ""


def test_every_struct_of_parameters_has_a_twin():
    declared = {
        (str(header.relative_to(CSRC)), name)
        for header in CSRC.rglob("params.h")
        for name in re.findall(r"struct (\w+Params) ", header.read_text())
    }
    assert declared == {(header, struct.__name__) for struct, header in MIRRORS.items()}


def test_swapped_fields_are_noticed():
    from torch_reduce_ops._operators.reduce.cpu import FoldParams

    recipe, rows, chunks, length = typing.get_type_hints(FoldParams).items()
    swapped = typing.NamedTuple("FoldParams", [recipe, chunks, rows, length])
    assert "FoldParams.rows" in complaints(swapped, MIRRORS[FoldParams])
