"""What a later release may not change. These files are only ever added to."""

import inspect
from pathlib import Path

import oracle
import torch
import torch.distributed.tensor  # Defines a private operator.
from support import ATTENTION, assert_all_same_bits, assert_same_bits

import torch_reduce_ops as redux
from torch_reduce_ops import huggingface

DATA = Path(__file__).parents[1] / "data"


def interface():
    for module in (redux, redux.distributed, huggingface):
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                bare = [
                    each.replace(annotation=each.empty)
                    for each in inspect.signature(value).parameters.values()
                ]
                yield f"{module.__name__}.{name}{inspect.Signature(bare)}"
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("redux::"):
            yield str(schema)


def test_the_public_names_signatures_and_schemas():
    public = sorted(line for line in interface() if "redux::_" not in line)
    assert public == (DATA / "interface.txt").read_text().splitlines()
    assert {name for name in vars(redux) if not name.startswith("_")} == {*redux.__all__, "huggingface"}


def test_a_program_exported_by_the_first_release_runs():
    """It was saved by torch 2.11, with a dynamic number of rows."""
    program = torch.export.load(DATA / "exported.pt2")
    assert {"redux.sum.default", "redux.add.default"} <= {str(node.target) for node in program.graph.nodes}
    x, masks = torch.randn(7, 9000), torch.randint(1 << 40, (7, 5))
    expected = (
        redux.sum(redux.add(x, x), 1, dtype=torch.float64),
        redux.vector_norm(x, 1, [0, 1], keepdim=True),
        redux.argmax(x, 0),
        redux.bitwise_or_reduce(masks, -1),
    )
    for actual, wanted in zip(program.module()(x, masks), expected, strict=True):
        assert_same_bits(actual, wanted)


def test_a_decomposed_program_with_out_from_the_first_release_runs():
    program = torch.export.load(Path(__file__).with_name("exported_with_out.pt2"))
    assert "auto_functionalized" in str(program.graph)
    x = torch.randn(3, 50)
    assert_same_bits(program.module()(x), redux.sum(x, 1))


def attention_inputs():
    """The programs were saved by torch 2.11, with other numbers of queries and keys than these."""
    return torch.randn(2, 4, 7, 16), *torch.randn(2, 2, 2, 70, 16), torch.rand(2, 1, 7, 70) < 0.7


def test_a_program_that_was_exported_with_fewer_options_of_attention_runs():
    program = torch.export.load(DATA / "exported_attention.pt2")
    assert f"redux.{ATTENTION}.default" in str(program.graph)
    query, key, value, mask = attention_inputs()
    expected = (
        oracle.expected(ATTENTION, query, key, value, mask, scale=0.5, enable_gqa=True),
        oracle.expected(ATTENTION, key, key, value, is_causal=True),
    )
    assert_all_same_bits(program.module()(query, key, value, mask), expected)


def test_a_program_that_holds_the_backward_of_attention_without_statistics_runs():
    program = torch.export.load(DATA / "exported_attention_backward.pt2")
    assert "redux._attention_backward.default" in str(program.graph)
    inputs, grad = attention_inputs(), torch.randn(2, 4, 7, 16)
    _, backward = oracle.attention.padded(*inputs, is_causal=True, enable_gqa=True)
    assert_all_same_bits(program.module()(*inputs, grad), backward(grad))
