"""Each public function's docstring has an example, and the example is right."""

import doctest
from importlib.util import find_spec

import pytest
import torch

import torch_reduce_ops as redux

FUNCTIONS = {name: getattr(redux, name) for name in redux.__all__ if name != "distributed"}
FUNCTIONS |= {f"distributed.{name}": getattr(redux.distributed, name) for name in redux.distributed.__all__}
if find_spec("transformers"):
    from torch_reduce_ops import huggingface

    FUNCTIONS |= {f"huggingface.{name}": getattr(huggingface, name) for name in huggingface.__all__}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_example(name):
    text = FUNCTIONS[name].__doc__
    assert "Example:" in text
    names = {"torch": torch, "redux": redux}
    if name.startswith("huggingface."):
        names[FUNCTIONS[name].__name__] = FUNCTIONS[name]
    example = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    # An example that needs several ranks is a plain block of code.
    assert example.examples or name.startswith(
        ("distributed.", "huggingface.prepare", "huggingface.parallelize")
    )
    assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed
