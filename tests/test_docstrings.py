"""Each public function's docstring has an example, and the example is right."""

import doctest

import pytest
import torch

import torch_reduce_ops as redux

FUNCTIONS = {name: getattr(redux, name) for name in redux.__all__ if name != "distributed"}
FUNCTIONS |= {f"distributed.{name}": getattr(redux.distributed, name) for name in redux.distributed.__all__}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_example(name):
    text = FUNCTIONS[name].__doc__
    assert "Example:" in text
    example = doctest.DocTestParser().get_doctest(text, {"torch": torch, "redux": redux}, name, None, 0)
    # An example that needs several ranks is a plain block of code.
    assert example.examples or name.startswith("distributed.")
    assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed
