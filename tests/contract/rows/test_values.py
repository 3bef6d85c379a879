"""The row operators' bits, gradients included, on every backend."""

import hashlib
import itertools
import math

import oracle
import pytest
import torch
from oracle.rows import gradients
from row_calls import CUDA_ROW_KERNELS, arguments, check, each_op, over_dim_1, random
from support import FLOATS, Target, assert_same_bits, name_of, on_a_small_gpu, run_python

import torch_reduce_ops as redux


@each_op
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_every_dtype(target, op, dtype):
    for length in (100, 2048):
        check(target, op, *arguments(op, random(target, dtype, 5, length)))


@each_op
@pytest.mark.slow
def test_every_length(target, op):
    edges = [1000, 1024, 1032, 4097, 8191, 8192, 8193, 16384, 16392, 32767, 32768, 32769]
    edges += [50257, 131072, 151936, 262152]  # Vocabularies, and a row that a GPU streams.
    few = [1, 33] if target.interpreted else [1, 8, 33, 8193]
    for length in [*range(1, 301), *edges] if target.fast else few:
        for dtype in (torch.bfloat16, torch.float32) if target.fast else (torch.float32,):
            check(target, op, *arguments(op, random(target, dtype, 3, length)))


def test_a_streamed_row(target):
    for op in ("softmax", "layer_norm"):
        check(target, op, *arguments(op, random(target, torch.float16, 2, 16400)))


@each_op
def test_special_values(target, op):
    length = 8200 if target.fast else 100
    x = random(target, torch.float32, 14, length)
    for row, value in enumerate([math.nan, math.inf, -math.inf]):
        x[3 * row, 0] = x[3 * row + 1, -1] = x[3 * row + 2, length - 8] = value
    x[9], x[10], x[11], x[12] = -math.inf, x[10].sign() * 1e4, x[11] * 1e-41, x[12] + 1e4
    x[13] = -torch.linspace(0, 110, length)
    check(target, op, *arguments(op, x))


@each_op
def test_float16_rows_whose_sums_it_cannot_hold(target, op):
    target.skip_if_interpreted()
    check(target, op, *arguments(op, random(target, torch.float16, 2, 70000, scale=300), torch.float32))


@each_op
def test_a_row_does_not_depend_on_its_batch(target, op):
    target.skip_if_interpreted()
    for count in (1, 2, 15, 16, 17, 255, 256, 257, 5000, 70000):
        check(target, op, *arguments(op, random(target, torch.bfloat16, count, 100 if count < 1000 else 8)))


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm"])
def test_a_parameters_gradient_does_not_depend_on_the_gpu(target, op):
    """On a small one, threads take larger groups of rows. float32 shows each sum's last bit."""
    shapes = [(2 * 8192 + 77, 5), (8192, 24), (3 * 8192, 8), (1001, 136), (131, 1030), (37, 8192), (5, 8200)]
    for shape in [(8192 + 77, 5), (19, 1030)] if target.interpreted else shapes:
        for dtype in (torch.float32, torch.bfloat16) if target.fast else (torch.float32,):
            call = arguments(op, random(target, dtype, *shape), torch.float32)
            check(target, op, *call)
            with on_a_small_gpu():
                check(target, op, *call)


@pytest.mark.parametrize("positions", [(0,), (2,), (3,), (2, 3)])
def test_some_of_a_norms_gradients(target, positions):
    args, _ = arguments("layer_norm", random(target, torch.float32, 5, 100))
    grad = random(target, torch.float32, 5, 100)
    expected = dict(zip((0, 2, 3), gradients("layer_norm", grad, *args), strict=True))
    for position in positions:
        args[position].requires_grad_()
    target.run("layer_norm", *args).backward(grad)
    for position in positions:
        assert_same_bits(args[position].grad, expected[position])


def test_the_parameters_of_no_rows_get_zeros(target):
    weight, bias = (torch.ones(7, device=target.device, requires_grad=True) for _ in range(2))
    target.run("layer_norm", torch.ones(0, 7, device=target.device), [7], weight, bias).sum().backward()
    assert weight.grad.tolist() == bias.grad.tolist() == [0] * 7


@pytest.mark.huge
@pytest.mark.parametrize(
    ("op", "length"), [("log_softmax", 50257), ("cross_entropy", 4096), ("rms_norm", 4096)]
)
def test_over_2_31_elements(kernel_target, op, length):
    target, count = kernel_target, 2**31 // length + 3
    if not target.on_gpu and op != "cross_entropy":
        pytest.skip("a result as large doubles the memory and the time")
    last = random(target, torch.bfloat16, 4, length)
    x = last.new_zeros(count, length)
    x[-4:] = last
    (_, *rest), options = arguments(op, x)
    result = target.run(op, x, *rest, **options)[-4:]
    rest = [rest[0][-4:]] if op == "cross_entropy" else rest
    assert_same_bits(result, oracle.expected(op, last, *rest, **options))


@each_op
def test_offsets_and_strides(target, op):
    target.skip_if_interpreted()
    base = random(target, torch.float16, 40, 320)
    views = [base[:5, offset : offset + 104] for offset in range(9 if target.fast else 2)]
    for x in (
        *views,
        base.t()[:5, :33],
        base[:5, ::3],
        base[:1, :100].expand(5, 100),
        base[:5, :100]._neg_view(),
    ):
        check(target, op, *arguments(op, x.detach()))


@pytest.mark.parametrize("op", ["softmax", "log_softmax", "logsumexp", "cross_entropy", "var", "std"])
def test_a_dim_that_is_not_the_last(target, op):
    lengths = [2, 8, 31, 33, 100, 257, 513, 1000, 2048, 2049, 4096, 4097, 9000] if target.fast else [33]
    for length, dtype in zip(lengths, itertools.cycle(FLOATS[:3])):
        for outer, inner in [(3, 5), (1, 300 if length < 300 else 40)] if target.fast else [(3, 5)]:
            x = random(target, dtype, outer, length, inner)
            x[0, 0, 1], x[0, -1, 2], x[0, :, 3] = math.nan, math.inf, -math.inf
            args, options = over_dim_1(op, x)
            check(target, op, args, options)
            if target.fast:
                assert "copy" not in redux.explain(op, *args, **options).kernel


@pytest.mark.gpu
@each_op
def test_each_cuda_kernel(op):
    target = Target("cuda", "cuda")
    with redux.use_backend("cuda"), on_a_small_gpu():
        for (_, shape), dtype in zip(CUDA_ROW_KERNELS, itertools.cycle([torch.bfloat16, torch.float32])):
            if len(shape) == 2 or not op.endswith("norm"):
                check(target, op, *over_dim_1(op, random(target, dtype, *shape)))


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_the_total_of_many_losses(target, reduction):
    for count in (1, 8193, 32768, 32769) if target.fast else (3,):
        args, _ = arguments("cross_entropy", random(target, torch.float32, count, 8))
        check(target, "cross_entropy", args, {"reduction": reduction})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=name_of)
def test_an_out_that_holds_the_rows_of_a_first_dim(target, dtype):
    x = random(target, dtype, 5, 3, 4)
    out = x.new_empty(3, 4, 5).permute(2, 0, 1)
    assert_same_bits(target.run("softmax", x, 0, out=out), oracle.expected("softmax", x, dim=0))


@pytest.mark.parametrize("op", ["softmax", "log_softmax", "cross_entropy"])
def test_dtype(target, op):
    for source, dtype in [
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float16),
        (torch.float16, torch.float64),
    ]:
        for length in (100, 128) if target.fast else (100,):
            args, options = arguments(op, random(target, source, 5, length))
            check(target, op, args, {**options, "dtype": dtype})
            assert (
                dtype != torch.float32
                or "copy" not in redux.explain(op, *args, **options, dtype=dtype).kernel
            )


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_cross_entropy_over_images(target, reduction):
    x, classes = (
        random(target, torch.float32, 3, 100, 4, 5),
        torch.randint(100, (3, 4, 5), device=target.device),
    )
    check(
        target, "cross_entropy", [x, classes], {"reduction": reduction, "ignore_index": int(classes[0, 0, 0])}
    )


def test_trailing_minus_infinity_changes_no_bit(target):
    x = random(target, torch.float32, 5, 100)
    padded = torch.nn.functional.pad(x, (0, 1948), value=-math.inf)
    assert_same_bits(target.run("softmax", padded, 1)[:, :100], target.run("softmax", x, 1))


DIGESTS = {
    "softmax": "58449a218856de2c",
    "log_softmax": "1a300b4fb8acc304",
    "logsumexp": "cb928ec81251b0dd",
    "cross_entropy": "acbf973cdf9b1b7f",
    "var": "6aadbd7ea4edbf95",
    "std": "9e8b6355bc6df28f",
    "rms_norm": "85aaf7cfc7b72c93",
    "layer_norm": "42bbb690bb7d0008",
}


@each_op
def test_pinned_digests(device, op):
    i = torch.arange(4 * 20000).view(4, -1)
    x = ((i * i % 1000003 * 7919 + i) % 2003 - 1001).float().div(128).to(device).requires_grad_()
    args = {
        "cross_entropy": [i[:, 7].to(device) % 20000],
        "rms_norm": [[20000]],
        "layer_norm": [[20000]],
    }.get(op, [1])
    result = getattr(redux, op)(x, *args)
    (grad,) = torch.autograd.grad(result, x, x.detach().flatten()[: result.numel()].view(result.shape))
    both = torch.cat([result.detach().flatten(), grad.flatten()]).cpu()
    assert hashlib.sha256(both.numpy().tobytes()).hexdigest()[:16] == DIGESTS[op]


@pytest.mark.parametrize("wrong", [-1, 5, 2**40])
def test_a_target_out_of_range_raises_on_the_cpu(wrong):
    with pytest.raises(IndexError, match=f"Target {wrong} is out of bounds"):
        redux.cross_entropy(torch.ones(2, 5), torch.tensor([0, wrong]))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton", "reference"])
def test_a_target_out_of_range_trips_an_assertion_on_a_gpu(backend):
    script = """
        import torch, torch_reduce_ops as redux
        redux.cross_entropy(torch.ones(2, 5).cuda(), torch.tensor([0, 2**40]).cuda()).item()
    """
    assert "device-side assert" in run_python(script=script, check=False, REDUX_BACKEND=backend).stderr


@pytest.mark.gpu
def test_cross_entropy_allocates_only_the_gradient():
    x = torch.randn(512, 50257, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    target = torch.zeros(512, dtype=torch.int64, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.autocast("cuda", torch.bfloat16):
        loss = redux.cross_entropy(x, target)
    assert torch.cuda.max_memory_allocated() - before < 2**20
    loss.backward()
    assert torch.cuda.max_memory_allocated() - before < 1.1 * x.nbytes
