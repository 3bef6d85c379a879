"""Bad options and shapes raise an error. So do bad offsets, lengths and pages, which a GPU asserts on."""

import math

import pytest
import torch
from support import assert_same_bits, calls_in_python, replanning, run_python
from torch.nn.attention.bias import causal_lower_right

import torch_reduce_ops as redux

# Valid indices for 7 queries and 32 keys, which may lie in two pages of 16. A bad case changes one of them.
PACKED = {"cu_seq_q": [0, 3, 7], "cu_seq_k": [0, 12, 32]}
CACHED = {**PACKED, "seqused_k": [5, 20]}
PAGED = {"cu_seq_q": [0, 3, 7], "seqused_k": [5, 20], "block_table": [[1, -1], [0, 1]]}
BAD_INDICES = {
    "queries decrease": (PACKED, {"cu_seq_q": [3, 2, 6]}, RuntimeError, "cu_seq_q must not decrease"),
    "keys decrease": (PACKED, {"cu_seq_k": [12, 11, 30]}, RuntimeError, "cu_seq_k must not decrease"),
    "queries start early": (PACKED, {"cu_seq_q": [-1, 3, 7]}, IndexError, "cu_seq_q runs from -1"),
    "queries end late": (PACKED, {"cu_seq_q": [0, 4, 8]}, IndexError, "cu_seq_q runs from 0 to 8"),
    "keys start early": (PACKED, {"cu_seq_k": [-1, 12, 32]}, IndexError, "cu_seq_k runs from -1"),
    "keys end late": (PACKED, {"cu_seq_k": [0, 13, 33]}, IndexError, "cu_seq_k runs from 0 to 33"),
    "over max_q": (PACKED, {"cu_seq_q": [0, 2, 7]}, RuntimeError, "5 queries, but max_q is 4"),
    "over max_k": (PACKED, {"cu_seq_k": [0, 11, 32]}, RuntimeError, "21 keys, but max_k is 20"),
    "a negative length": (CACHED, {"seqused_k": [-1, 20]}, IndexError, "seqused_k is negative"),
    "a length over its room": (CACHED, {"seqused_k": [13, 20]}, IndexError, "has room for"),
    "a length over its table": (PAGED, {"seqused_k": [5, 33]}, IndexError, "has room for"),
    "a paged length over max_k": (PAGED, {"seqused_k": [5, 21]}, RuntimeError, "21 keys, but max_k is 20"),
    "a negative page": (PAGED, {"block_table": [[1, -1], [0, -1]]}, IndexError, "page -1 is not in the pool"),
    "a page past the pool": (
        PAGED,
        {"block_table": [[2, -1], [0, 1]]},
        IndexError,
        "page 2 is not in the pool",
    ),
}


def attend_with(indices, index_dtype=torch.int32, **options):
    query, key = torch.ones(7, 4, 16), torch.ones(32, 2, 16)
    key = key.view(2, 16, 2, 16) if "block_table" in indices else key
    arguments = {"query": query, "key": key, "value": key, "cu_seq_k": None, "max_q": 4, "max_k": 20}
    arguments |= {name: torch.tensor(entries, dtype=index_dtype) for name, entries in indices.items()}
    return redux.varlen_attn(**{**arguments, "enable_gqa": True, **options})


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("name", BAD_INDICES)
def test_bad_indices_on_a_first_call_and_on_a_repeat(name, index_dtype):
    """A repeat runs in C++, which skips a program's checks, so the CPU's kernel must notice."""
    good, change, error, message = BAD_INDICES[name]
    with replanning():
        for _ in range(2):
            with pytest.raises(error, match=message):
                attend_with({**good, **change}, index_dtype)
            expected, calls_before = attend_with(good, index_dtype), calls_in_python()
            assert_same_bits(attend_with(good, index_dtype), expected)
            assert calls_in_python() == calls_before


@pytest.mark.parametrize("name", BAD_INDICES)
def test_bad_indices_on_the_reference_backend(name):
    good, change, error, message = BAD_INDICES[name]
    with redux.use_backend("reference"), pytest.raises(error, match=message):
        attend_with({**good, **change})


@pytest.mark.parametrize(
    ("good", "change"),
    [
        (PACKED, {"cu_seq_q": [0, 3, 2**32 + 7]}),
        (CACHED, {"seqused_k": [2**32 + 5, 20]}),
        (PAGED, {"block_table": [[2**32 + 1, -1], [0, 1]]}),
    ],
)
def test_an_int64_index_is_not_cut_to_32_bits(good, change):
    attend_with(good, torch.int64)
    with pytest.raises(IndexError):
        attend_with({**good, **change}, torch.int64)


def test_offsets_that_are_edited_before_the_backward_are_refused():
    query, offsets = torch.ones(7, 2, 16, requires_grad=True), torch.tensor([0, 3, 7])
    for _ in range(2):
        out = redux.varlen_attn(query, query, query, offsets, offsets, 4, 4)
        out.sum().backward(retain_graph=True)
        offsets.data[2] = 99  # Autograd does not notice an edit through `data`.
        with pytest.raises(IndexError, match="runs from 0 to 99"):
            out.sum().backward()
        offsets[2] = 7


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["queries decrease", "keys end late", "over max_q", "a negative length", "a page past the pool"]
)
def test_bad_indices_trip_an_assertion_on_a_gpu(name):
    good, change, _, _ = BAD_INDICES[name]
    script = f"""
        import torch, torch_reduce_ops as redux
        torch.set_default_device("cuda")
        query, key = torch.ones(7, 4, 16), torch.ones({(2, 16, 2, 16) if good is PAGED else (32, 2, 16)})
        for indices in ({good}, {good | change}):
            tensors = {{name: torch.tensor(entries, dtype=torch.int32) for name, entries in indices.items()}}
            tensors.setdefault("cu_seq_k", None)
            redux.varlen_attn(query, key, key, max_q=4, max_k=20, enable_gqa=True, **tensors)
            torch.cuda.synchronize()
            print("passed", flush=True)
    """
    done = run_python(script=script, check=False)
    assert done.stdout.count("passed") == 1 and "device-side assert" in done.stderr, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("indices", "options", "error", "message"),
    [
        (PACKED, {"enable_gqa": False}, ValueError, "same number of heads"),
        (PACKED, {"query": torch.ones(7, 3, 16)}, ValueError, "multiple of kv heads"),
        (PACKED, {"query": torch.ones(1, 7, 4, 16)}, RuntimeError, r"must be \(tokens, heads, size\)"),
        (PACKED, {"query": torch.ones(7, 4, 8)}, RuntimeError, "one head size"),
        (PACKED, {"value": torch.ones(31, 2, 16)}, RuntimeError, "must both be"),
        (PACKED, {"value": torch.ones(32, 2, 16).half()}, RuntimeError, "same dtype"),
        (PACKED, {"cu_seq_k": None}, ValueError, "only if there is a block_table"),
        (PACKED, {"cu_seq_k": torch.tensor([0, 32])}, RuntimeError, r"must have the shape \[3\]"),
        (PACKED, {"cu_seq_q": torch.tensor([[0, 3, 7]])}, RuntimeError, "cu_seq_q must have the shape"),
        (PACKED, {"cu_seq_q": torch.tensor([0.0, 3, 7])}, TypeError, "cu_seq_q"),
        (PACKED, {"cu_seq_q": [0, 3, 7]}, TypeError, "cu_seq_q"),
        (PACKED, {"cu_seq_q": torch.tensor([0, 3, 7], device="meta")}, RuntimeError, "same device"),
        (PACKED, {"max_q": -1}, ValueError, "must not be negative"),
        (PACKED, {"max_k": 2.5}, TypeError, "max_k"),
        (CACHED, {"seqused_k": torch.tensor([5])}, RuntimeError, r"must have the shape \[2\]"),
        (PAGED, {"seqused_k": None}, ValueError, "needs seqused_k"),
        (PAGED, {"block_table": torch.tensor([0, 1])}, RuntimeError, "block_table must have the shape"),
        (PAGED, {"key": torch.ones(32, 2, 16)}, RuntimeError, "pages, page size"),
        (PAGED, dict.fromkeys(("key", "value"), torch.ones(2, 0, 2, 16)), RuntimeError, "at least one key"),
    ],
)
def test_arguments_of_varlen_attn_that_do_not_suit(indices, options, error, message):
    with pytest.raises(error, match=message):
        attend_with(indices, **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window_size": (-2, 0)}, ValueError, "-1 or more"),
        ({"window_size": (3,)}, ValueError, r"\(left, right\)"),
        ({"window_size": (1.5, 0)}, TypeError, "window_size"),
        ({"softcap": 0}, ValueError, "positive"),
        ({"softcap": math.inf}, ValueError, "positive"),
        ({"softcap": math.nan}, ValueError, "positive"),
        ({"sinks": torch.ones(2)}, RuntimeError, "each of the 4 query heads"),
        ({"sinks": torch.ones(4, dtype=torch.int64)}, TypeError, "sinks"),
        ({"sinks": torch.ones(4, device="meta")}, RuntimeError, "same device"),
        ({"sinks": 1.0}, TypeError, "sinks"),
    ],
)
def test_options_of_both_functions_that_are_out_of_range(options, error, message):
    x = torch.ones(1, 4, 3, 16)
    with pytest.raises(error, match=message):
        redux.scaled_dot_product_attention(x, x, x, **options)
    with pytest.raises(error, match=message):
        attend_with(PACKED, **options)


@pytest.mark.parametrize("dropout_p", [-0.1, 1.1, math.nan])
def test_a_dropout_p_that_is_no_probability(dropout_p):
    x = torch.ones(3, 16)
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        redux.scaled_dot_product_attention(x, x, x, dropout_p=dropout_p)


def test_a_causal_bias_of_another_size():
    x = torch.ones(3, 16)
    with pytest.raises(RuntimeError, match="for 3 queries and 4 keys"):
        redux.scaled_dot_product_attention(x, x, x, causal_lower_right(3, 4))


@pytest.mark.parametrize("indices", [CACHED, PAGED], ids=["cached", "paged"])
def test_a_call_with_seqused_k_has_no_gradient(indices):
    for _ in range(2):
        out = attend_with(indices, query=torch.ones(7, 4, 16, requires_grad=True))
        with pytest.raises(RuntimeError, match="has no gradient"):
            out.sum().backward()


def test_a_backward_operator_checks_the_shapes_that_its_kernels_trust():
    x = torch.ones(2, 4, 3, 8)
    options = None, None, None, False, 0.0, None, False, -1, -1, None
    out, statistics = torch.ops.redux._scaled_dot_product_attention(x, x, x, *options)
    for results in [(out[:1], statistics, x), (out, statistics[..., :2], x), (out, statistics, x.double())]:
        with pytest.raises(RuntimeError, match="do not suit"):
            torch.ops.redux._attention_gradients(x, x, x, *options, *results, None)
