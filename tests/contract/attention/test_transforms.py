"""Attention's options through `torch.ops`, fake tensors, `torch.compile`, export, `vmap` and autocast."""

import io

import pytest
import torch
from attention_cases import CAUSAL, EVERYTHING, WINDOW, Case, in_pages, packed_case, padded_case
from support import ATTENTION, Target, assert_all_same_bits, assert_same_bits, name_of
from torch.utils._python_dispatch import TorchDispatchMode

import torch_reduce_ops as redux

attend = redux.scaled_dot_product_attention
each_way = pytest.mark.parametrize("way", ["padded", "packed", "paged"])


def case_for(way, device, length=7, **options):
    """Returns a float32 case with every option but dropout. All its sizes grow with `length`."""
    target, options = (
        Target("triton" if device == "cuda" else "cpu", device),
        {**EVERYTHING, **WINDOW, **options},
    )
    if way == "padded":
        return padded_case(target, torch.float32, 3, length, length + 80, **options)
    case = packed_case(target, torch.float32, [3, length, 2], [5, 10 * length + 90, 9], **options)
    return in_pages(case, 10) if way == "paged" else case


def grads_for(case):
    return None if "seqused_k" in case.options else case.random_grads()


@each_way
def test_the_torch_ops_forms(device, way):
    case = case_for(way, device)
    packet, plain = getattr(torch.ops.redux, case.op), case.without("return_lse")
    grads, plain_grads = grads_for(case), grads_for(plain)
    for function in (packet, packet.return_lse):
        assert_all_same_bits(case.results_and_gradients(grads, function), case.results_and_gradients(grads))
        assert_all_same_bits(case.with_options(return_lse=False).results(function), plain.results())
    for function in (packet, packet.default):
        expected = plain.results_and_gradients(plain_grads)
        assert_all_same_bits(plain.results_and_gradients(plain_grads, function), expected)


class AttentionCalls(TorchDispatchMode):
    """Records the calls of the private operators that own attention's kernels."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if str(func).startswith("redux._") and "att" in str(func):
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


@pytest.mark.slow
@each_way
def test_opcheck_of_the_forward_and_backward_operators(device, way):
    case = case_for(way, device, **({"dropout_p": 0.3} if way == "padded" else {}))
    query, *others = case.inputs
    case = case.with_inputs([query.transpose(-3, -2).contiguous().transpose(-3, -2), *others])
    case = case.with_inputs([tensor.nan_to_num() for tensor in case.inputs])  # opcheck compares the inputs.
    with AttentionCalls() as recorded:
        case.results_and_gradients(grads_for(case))
    assert len(recorded.calls) == (1 if way == "paged" else 2)
    for operator, args in recorded.calls:
        torch.library.opcheck(operator, tuple(arg.detach() if torch.is_tensor(arg) else arg for arg in args))


@each_way
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=name_of)
def test_meta_tensors_get_the_same_layouts(way, dtype):
    def on_meta(argument):
        return argument.to("meta") if torch.is_tensor(argument) else argument

    case = case_for(way, "cpu")
    case = case.with_inputs([tensor.to(dtype) for tensor in case.inputs])
    options = {name: on_meta(option) for name, option in case.options.items()}
    meta, real = Case(case.op, [*map(on_meta, case.args)], options).results(), case.results()
    assert [(x.shape, x.stride(), x.dtype) for x in meta] == [(x.shape, x.stride(), x.dtype) for x in real]
    assert [tensor.dtype for tensor in real] == [dtype, torch.float32]


@each_way
def test_compiled_once_for_any_lengths_and_bounds(device, way, fresh_compiler):
    compiled = torch.compile(getattr(redux, case_for(way, device).op), fullgraph=True, dynamic=True)
    for length, stance in ((7, "default"), (19, "fail_on_recompile")):
        case = case_for(way, device, length)
        grads = grads_for(case)
        with torch.compiler.set_stance(stance):
            actual = case.results_and_gradients(grads, compiled)
        assert_all_same_bits(actual, case.results_and_gradients(grads))


def test_compiled_with_a_bound_that_is_read_from_the_offsets(fresh_compiler):
    def function(x, offsets):
        longest = offsets.diff().max().item()
        return redux.varlen_attn(x, x, x, offsets, offsets, longest, longest, **CAUSAL)

    x, offsets = torch.randn(9, 2, 16), torch.tensor([0, 2, 9])
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        actual = torch.compile(function, fullgraph=True, backend="aot_eager")(x, offsets)
    assert_same_bits(actual, function(x, offsets))


def test_compiled_dropout_drops_the_same_weights_in_the_backward(device, fresh_compiler):
    """Inductor draws seeds of its own. With 16 keys whose values are one-hot, the result is the weights."""
    case = case_for("padded", device).without(*EVERYTHING).with_options(dropout_p=0.5)
    query, key, _ = case.inputs
    one_hot = torch.eye(16, device=device).repeat(3, 2, 1, 1)
    case = case.with_inputs([query, key[:, :, :16], one_hot])
    (grad,) = case.random_grads()
    weights, _, _, value_grad = case.results_and_gradients([grad], torch.compile(attend, fullgraph=True))
    assert 0.4 < (weights == 0).float().mean() < 0.6
    torch.testing.assert_close(value_grad, (weights.mT @ grad).unflatten(1, (2, 2)).sum(2))


@pytest.mark.slow
@each_way
@pytest.mark.parametrize("return_lse", [False, True])
def test_exported_saved_and_loaded(way, return_lse):
    """The program runs on other lengths than those that it was exported with."""

    def tensors_of(case):
        named = {**dict(enumerate(case.args)), **case.options}
        return {name: argument for name, argument in named.items() if torch.is_tensor(argument)}

    class Attention(torch.nn.Module):
        def forward(self, tensors):
            given = dict(zip(tensors_of(first), tensors, strict=True))
            args = [given.get(position, argument) for position, argument in enumerate(first.args)]
            args[5:] = [] if way == "padded" else [args[0].shape[0], 1000]  # These are max_q and max_k.
            options = {name: given.get(name, option) for name, option in first.options.items()}
            return Case(first.op, args, options).results()

    first, second = (case_for(way, "cpu", length, return_lse=return_lse) for length in (7, 19))
    example, file = list(tensors_of(first).values()), io.BytesIO()
    shapes = [[torch.export.Dim.AUTO] * tensor.dim() for tensor in example]
    program = torch.export.export(Attention(), (example,), dynamic_shapes=(shapes,))
    torch.export.save(program, file)
    file.seek(0)
    for module in (torch.export.load(file).module(), program.run_decompositions().module()):
        assert_all_same_bits(module(list(tensors_of(second).values())), second.results())


def assert_vmap_is_a_loop(function, tensors, dims):
    """Each tensor has a first dim of samples. Where `dims` has None, all samples take the first."""
    pairs = list(zip(tensors, dims, strict=True))
    samples = [function(*(x[0 if dim is None else i] for x, dim in pairs)) for i in range(len(tensors[0]))]
    actual = torch.vmap(function, dims)(*(x[0] if dim is None else x for x, dim in pairs))
    assert_all_same_bits(actual, [torch.stack(parts) for parts in zip(*samples, strict=True)])


@pytest.mark.parametrize(
    "dims", [(0, 0, 0, 0), (None, 0, 0, None), (0, None, None, None), (None, None, None, 0)], ids=name_of
)
def test_vmap_with_a_mask(dims):
    tensors = *torch.randn(3, 5, 2, 3, 4), torch.rand(5, 3, 3) < 0.7
    assert_vmap_is_a_loop(lambda *inputs: [attend(*inputs)], tensors, dims)
    assert_vmap_is_a_loop(torch.func.grad(lambda *inputs: attend(*inputs).sum(), (1,)), tensors, dims)


@pytest.mark.parametrize("way", ["padded", "packed"])
@pytest.mark.parametrize("dims", [(0, 0, 0, 0), (None, 0, 0, None), (None, None, None, 0)], ids=name_of)
def test_vmap_with_every_option(way, dims):
    """The fourth tensor is the sinks."""
    case = case_for(way, "cpu")
    tensors = [torch.randn(3, *tensor.shape) for tensor in case.inputs]

    def results(*inputs):
        return case.with_inputs(inputs).results()

    def loss(*inputs):
        return sum(result.sum() for result in results(*inputs))

    assert_vmap_is_a_loop(results, tensors, dims)
    assert_vmap_is_a_loop(torch.func.grad(loss, (0, 1, 2, 3)), tensors, dims)


@each_way
def test_autocast_narrows_all_but_the_sinks(device, way):
    target = Target("triton" if device == "cuda" else "cpu", device)
    if way == "padded":
        narrow = padded_case(target, torch.bfloat16, 1, 5, 9, **EVERYTHING)
    else:
        narrow = packed_case(target, torch.bfloat16, [5, 2], [9, 3], **EVERYTHING)
    narrow = in_pages(narrow, 10) if way == "paged" else narrow
    query, key, value, sinks = narrow.inputs
    with torch.autocast(device, torch.bfloat16):
        actual = narrow.with_inputs([query.float(), key, value.float(), sinks]).results()
    assert_all_same_bits(actual, narrow.results())


def test_autocast_narrows_a_mask(device):
    (query, key), mask = torch.randn(2, 1, 2, 5, 64, device=device), torch.randn(5, 5, device=device)
    key = key[:, :1]
    with torch.autocast(device, torch.bfloat16):
        actual = attend(query, key.bfloat16(), key, mask)
    assert_same_bits(actual, attend(*(x.bfloat16() for x in (query, key, key, mask))))


@each_way
def test_explain(device, way):
    case = case_for(way, device)
    explanation = redux.explain(case.op, *case.args, **case.options)
    assert explanation.backend == ("triton" if device == "cuda" else "cpu")
    assert "reference" in explanation.rejected and "copy" not in explanation.kernel
    with pytest.raises(ValueError, match="softcap"):
        redux.explain(case.op, *case.args, **{**case.options, "softcap": -1.0})


def test_explain_leaves_the_generator_alone():
    x, before = torch.ones(3, 16), torch.get_rng_state()
    redux.explain(ATTENTION, x, x, x, dropout_p=0.5)
    assert torch.equal(torch.get_rng_state(), before)
