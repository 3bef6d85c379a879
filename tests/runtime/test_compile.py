import math

import pytest
import torch
from samples import DTYPES, FLOAT_OPS, sample
from support import assert_same_bits
from torch._dynamo.testing import CompileCounterWithBackend

import torch_reduce_ops as redux

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def every_operator(namespace):
    def function(values, masks):
        results = [
            getattr(namespace, op)(masks if op.startswith("bitwise") else values, dim=1) for op in DTYPES
        ]
        return [*results, namespace.add(values, values[0])]

    return function


def inputs(rows, length, device):
    return sample("prod", torch.float32, (rows, length)).to(device), sample(
        "sum", torch.int64, (rows, length)
    ).to(device)


def assert_all_same(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert_same_bits(got, wanted)


@pytest.mark.parametrize("namespace", [redux, torch.ops.redux], ids=["functions", "operators"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_one_graph_with_the_bits_of_eager(device, namespace, dynamic):
    function, counter = every_operator(namespace), CompileCounterWithBackend("inductor")
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend=counter)
    for shape in [(5, 100), (7, 9000), (12, 3)] if dynamic else [(5, 100)]:
        arguments = inputs(*shape, device)
        assert_all_same(compiled(*arguments), function(*arguments))
    assert counter.frame_count == 1


@pytest.mark.parametrize("namespace", [redux, torch.ops.redux], ids=["functions", "operators"])
def test_reduce_overhead(device, namespace):
    function = every_operator(namespace)
    compiled = torch.compile(function, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        arguments = inputs(3, 70000, device)
        assert_all_same(compiled(*arguments), function(*arguments))


@pytest.mark.parametrize("namespace", [redux, torch.ops.redux], ids=["functions", "operators"])
@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_the_operators(device, namespace, strict):
    function = every_operator(namespace)

    class Module(torch.nn.Module):
        def forward(self, values, masks):
            return function(values, masks)

    sizes = {0: torch.export.Dim("rows"), 1: torch.export.Dim("length", min=2)}
    program = torch.export.export(
        Module(), inputs(5, 100, device), dynamic_shapes=(sizes, sizes), strict=strict
    )
    assert all(f"redux.{op}" in str(program.graph) for op in ("add", *DTYPES))
    arguments = inputs(3, 9000, device)
    assert_all_same(program.module()(*arguments), function(*arguments))


def test_a_dim_that_becomes_symbolic():
    compiled = torch.compile(
        lambda x, dim: redux.sum(x, dim), fullgraph=True, backend="aot_eager", dynamic=True
    )
    x = torch.randn(3, 4, 5, 6)
    for dim in range(4):
        assert_same_bits(compiled(x, dim), redux.sum(x, dim))


def test_sizes_that_depend_on_data():
    def function(x):
        kept = x[x[:, 0] > 0]
        return redux.sum(redux.add(kept, kept), 0), redux.amax(kept, 0)

    x = torch.randn(20, 4)
    assert_all_same(torch.compile(function, fullgraph=True, backend="aot_eager")(x), function(x))


@pytest.mark.parametrize("step", [1, 2])
def test_out(device, step):
    def function(x, buffer):
        redux.sum(x, 1, out=buffer[0, ::step][:4])
        redux.add(x[:, 0], x[:, 1], out=buffer[1, ::step][:4])
        return buffer * 2

    x, buffers = torch.randn(4, 50, device=device), torch.zeros(2, 2, 8, device=device)
    expected, written = function(x, buffers[0]), buffers[1].clone()
    assert_all_same([torch.compile(function, fullgraph=True)(x, written), written], [expected, buffers[0]])


def test_code_that_uses_the_strides_of_a_result(device):
    def function(x, y):
        total = redux.add(x.permute(2, 0, 1), y)
        return total.permute(1, 2, 0).view(-1) * 2, redux.sum(total, 1).view(-1) * 2

    arguments = torch.randn(3, 4, 5, device=device), torch.randn(4, device=device)
    assert_all_same(torch.compile(function, fullgraph=True)(*arguments), function(*arguments))


def test_training_does_not_recompile_for_each_size(device):
    def loss(x, bias):
        shifted = redux.add(x, bias)
        return sum(getattr(redux, op)(shifted, dim=1) for op in FLOAT_OPS)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend=counter)
    for rows, length in [(5, 20), (7, 33), (12, 3)]:
        x = (torch.rand(rows, length, device=device) + 0.5).requires_grad_()
        bias = torch.zeros(length, device=device, requires_grad=True)
        got, expected = (torch.autograd.grad(each(x, bias).sum(), (x, bias)) for each in (compiled, loss))
        # Inductor rounds the elementwise steps between our operators in its own way.
        torch.testing.assert_close(got, expected)
    assert counter.frame_count == 1


def test_use_backend_around_and_inside_compiled_code():
    x, compiled = torch.ones(3), torch.compile(redux.sum, fullgraph=True, backend="aot_eager")
    assert compiled(x) == 3
    with redux.use_backend("cuda"), pytest.raises(RuntimeError, match="takes only CUDA"):
        compiled(x)

    @torch.compile(backend="aot_eager")
    def inside(x):
        with redux.use_backend("cuda"):
            return redux.sum(x + 1)

    with pytest.raises(RuntimeError, match="takes only CUDA"):
        inside(x)
    assert compiled(x) == 3


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_out_that_inductor_would_place_on_its_input(device, mode):
    def function(x):
        h = x @ x
        y, z, w = h.clone(), h.clone(), h.clone()
        redux.mean(h, 0, out=y[0])
        torch.ops.redux.amax.out(h, [1], out=z[1])
        redux.add(h.t(), h, out=w)
        return y, z, w

    with mode():
        x = torch.randint(9, (8, 8), device=device).float()
        assert_all_same(torch.compile(function, fullgraph=True)(x), function(x))


def test_a_strided_out_whose_size_depends_on_data(device):
    def function(x, mask):
        y = x[mask]
        table = y.new_zeros(len(y), 2)
        redux.sum(y, 1, out=table[:, 0])
        redux.add(y[:, 0], y[:, 1], out=table[:, 1])
        return table

    x = torch.randn(20, 4, device=device)
    assert_same_bits(torch.compile(function, fullgraph=True)(x, x[:, 0] > 0), function(x, x[:, 0] > 0))


def test_an_aot_inductor_package_keeps_every_argument(tmp_path):
    class Module(torch.nn.Module):
        def forward(self, x):
            return (
                redux.vector_norm(x, math.inf),
                redux.vector_norm(x, math.inf, 1, True, dtype=torch.float64),
                torch.ops.redux.vector_norm(x, 1, 0),
                redux.any(x, []),
                redux.all(x, [], True),
                redux.sum(x, [], dtype=torch.float64),
                redux.mean(x.half(), 1, dtype=torch.float32),
                redux.amax(x, []),
                redux.argmax(x),
                redux.argmin(x, 0),
            )

    x = torch.randn(3, 5).relu()
    package = torch._inductor.aoti_compile_and_package(
        torch.export.export(Module(), (x,)), package_path=str(tmp_path / "model.pt2")
    )
    assert_all_same(torch._inductor.aoti_load_package(package)(x), Module()(x))
