"""`override_torch`, which gives torch's plain reductions our order and changes nothing else."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from samples import namesake, sample
from support import assert_same_bits, run_python
from torch.testing._internal.two_tensor import TwoTensor

import torch_reduce_ops as redux

OPS = ["sum", "mean", "nansum", "prod", "vector_norm"]


def order_sensitive_rows(device="cpu"):
    """Returns rows on which torch's order and ours differ."""
    return sample("prod", torch.float32, (16, 30000), 30000).to(device)


def is_overridden():
    x = order_sensitive_rows()
    return torch.equal(x.sum(1), redux.sum(x, 1))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("op", OPS)
def test_functions_methods_and_out(device, op, mode):
    x, ours = order_sensitive_rows(device), getattr(redux, op)
    assert not torch.equal(namesake(op)(x, dim=1), ours(x, dim=1))
    method = torch.Tensor.norm if op == "vector_norm" else getattr(torch.Tensor, op)
    with mode(), redux.override_torch():
        assert_same_bits(namesake(op)(x), ours(x))
        assert_same_bits(method(x, dim=-1, keepdim=True), ours(x, dim=1, keepdim=True))
        assert_same_bits(namesake(op)(x, dim=1, dtype=torch.float64), ours(x, dim=1, dtype=torch.float64))
        for out in (x.new_empty(16), x.new_empty(0)):
            assert namesake(op)(x, dim=1, out=out) is out
            assert_same_bits(out, ours(x, dim=1))


def test_the_sums_in_the_backward_of_torch(device):
    grad, bias = order_sensitive_rows(device), torch.zeros(16, 1, device=device, requires_grad=True)
    with redux.override_torch():
        (torch.zeros_like(grad) + bias).backward(grad)
    assert_same_bits(bias.grad, redux.sum(grad, 1, keepdim=True))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_other_calls_go_to_torch(device):
    x = order_sensitive_rows(device)[:, :500].requires_grad_()

    def results():
        jagged = torch.nested.as_nested_tensor([x, x[:3]], layout=torch.jagged)
        cubic = torch.linalg.vector_norm(x, 3, dim=1)
        return [
            torch.view_as_real(torch.complex(x, x).sum(1)),
            x.to_sparse().sum(0).to_dense(),
            cubic,
            torch.autograd.grad(cubic[0], x)[0],
            torch.linalg.vector_norm(x, -math.inf),
            (x > 0).sum(1),
            x.detach().sum(dtype=torch.int32),
            jagged.sum(-1).values().isfinite(),
        ]

    expected = results()
    with redux.override_torch():
        for got, reference in zip(results(), expected, strict=True):
            assert_same_bits(got, reference)


def test_the_errors_of_torch_remain():
    x = torch.ones(3, 4)
    with redux.override_torch():
        with pytest.raises(IndexError):
            x.sum(2)
        with pytest.raises(RuntimeError, match="automatic differentiation"):
            torch.sum(x.clone().requires_grad_(), 1, out=torch.empty(3))
        with pytest.raises(RuntimeError, match="dtype"):
            torch.sum(x, 1, dtype=torch.float64, out=torch.empty(3))


def test_nests_and_leaves_nothing_behind():
    before = torch._C._dispatch_dump("aten::sum.dim_IntList"), torch.compiler.config.cache_key_tag
    with pytest.raises(KeyError), redux.override_torch():
        with redux.override_torch():
            assert is_overridden()
        assert is_overridden()
        raise KeyError
    assert not is_overridden()
    assert (torch._C._dispatch_dump("aten::sum.dim_IntList"), torch.compiler.config.cache_key_tag) == before


def test_lasts_until_it_is_left_with_no_reference_kept():
    run_python(
        script="""
        import gc, torch, torch_reduce_ops as redux
        x = torch.randn(16, 30000)
        redux.override_torch().__enter__()
        redux.use_backend("reference").__enter__()
        gc.collect()
        assert torch.equal(x.sum(1), redux.sum(x, 1))
        assert redux.explain("sum", x).backend == "reference"
        """
    )


def test_as_a_decorator():
    decorated = redux.override_torch()(is_overridden)
    assert decorated() and decorated() and not is_overridden()


@pytest.mark.parametrize("cpp_runtime", [True, False], ids=["C++ runtime", "only Python"])
def test_entering_and_leaving_while_other_threads_run_torch(cpp_runtime):
    run_python(
        script=f"""
        import threading, time, torch
        from concurrent.futures import ThreadPoolExecutor
        if not {cpp_runtime}:
            torch.__version__ += ".other"
        import torch_reduce_ops as redux

        done, rows = threading.Event(), torch.randn(16, 30000)
        before = rows.sum(1)
        compiled = torch.compile(lambda x: x.sum(1), backend="aot_eager", fullgraph=True)

        def work(function):
            x, b = torch.ones(4, 8, requires_grad=True), torch.ones(8, requires_grad=True)
            while not done.is_set():
                assert function(x, b)

        def train(x, b):
            return torch.autograd.grad((x + b).sum(), b)[0][0] == 4

        with ThreadPoolExecutor(4) as pool:
            threads = [pool.submit(work, job) for job in [train] * 3 + [lambda x, b: compiled(x)[0] == 8]]
            for _ in range(400):
                with redux.override_torch():
                    time.sleep(0.001)
            done.set()
            for thread in threads:
                thread.result()
        with redux.override_torch():
            assert torch.equal(rows.sum(1), redux.sum(rows, 1))
        assert torch.equal(rows.sum(1), before) and not torch.equal(before, redux.sum(rows, 1))
        """
    )


@pytest.mark.parametrize("ord", [1, 2, math.inf])
def test_foreach_norms(device, ord):
    parameters = [torch.zeros_like(row, requires_grad=True) for row in order_sensitive_rows(device)]
    for parameter, grad in zip(parameters, order_sensitive_rows(device), strict=True):
        parameter.grad = grad
    norms = torch.stack([redux.vector_norm(parameter.grad, ord) for parameter in parameters])
    with redux.override_torch():
        assert_same_bits(
            torch.stack(torch._foreach_norm([parameter.grad for parameter in parameters], ord)), norms
        )
        assert_same_bits(torch.nn.utils.clip_grad_norm_(parameters, 1.0, ord), redux.vector_norm(norms, ord))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compiled_code_has_the_inner_sums_of_eager_code(device, mode):
    def function(x, y):
        return [
            F.pairwise_distance(x, y),
            torch.logsumexp(x, 1),
            torch.dist(x, y),
            F.mse_loss(x, y),
            F.mse_loss(x, y, reduction="none"),
            F.smooth_l1_loss(x, y, reduction="sum"),
            torch.renorm(x, 2, 0, 1.0),
            *torch._foreach_norm([x, y]),
        ]

    with mode(), redux.override_torch():
        x, y = order_sensitive_rows(device), order_sensitive_rows(device)
        for got, reference in zip(torch.compile(function, fullgraph=True)(x, y), function(x, y), strict=True):
            assert_same_bits(got, reference)


@pytest.mark.usefixtures("fresh_compiler")
def test_the_gradient_of_a_compiled_convolution_s_bias(device):
    layer = torch.nn.Conv1d(2, 16, 1, device=device, dtype=torch.float64)
    x, grad = (
        torch.randn(3, 2, 9000, device=device).double(),
        torch.randn(3, 16, 9000, device=device).double() / 3,
    )
    with redux.override_torch():
        assert_same_bits(
            *(torch.autograd.grad(module(x), layer.bias, grad)[0] for module in (torch.compile(layer), layer))
        )


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_subclass_that_holds_tensors():
    x = order_sensitive_rows()
    with redux.override_torch():
        result = torch.compile(lambda pair: pair.sum(1), fullgraph=True)(TwoTensor(x, x * 2))
    assert_same_bits(result.a, redux.sum(x, 1))


def test_holds_for_every_thread_until_the_last_exit():
    entered, leave = threading.Event(), threading.Event()

    def hold():
        with redux.override_torch():
            entered.set()
            leave.wait()

    with ThreadPoolExecutor(1) as pool:
        with redux.override_torch():
            pool.submit(hold)
            entered.wait()
        overridden = is_overridden()
        leave.set()
    assert overridden and not is_overridden()


def test_transforms_of_torch_calls():
    x = order_sensitive_rows()
    with redux.override_torch():
        assert_same_bits(torch.vmap(torch.sum)(x), redux.sum(x, 1))
        assert_same_bits(torch.func.jvp(lambda x: x.sum(1), (x,), (x,))[1], redux.sum(x, 1))
        assert_same_bits(torch.func.grad(torch.sum)(x), torch.ones_like(x))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compiled_forward(device, mode):
    def function(x, out):
        torch.sum(x, 1, out=out)
        return [out, x.sum(), *(namesake(op)(x, dim=1) for op in OPS)]

    with mode(), redux.override_torch():
        x = order_sensitive_rows(device)
        results = torch.compile(function, fullgraph=True)(x, x.new_empty(16))
    expected = [redux.sum(x, 1), redux.sum(x), *(getattr(redux, op)(x, dim=1) for op in OPS)]
    for got, reference in zip(results, expected, strict=True):
        assert_same_bits(got, reference)


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_backward(device):
    grad, bias = order_sensitive_rows(device), torch.zeros(16, 1, device=device, requires_grad=True)
    with redux.override_torch():
        torch.compile(lambda x, bias: x + bias, fullgraph=True)(torch.zeros_like(grad), bias).backward(grad)
    assert_same_bits(bias.grad, redux.sum(grad, 1, keepdim=True))


def test_compiled_code_does_not_cross_the_boundary(tmp_path):
    """In memory, on another thread, and on disk for a second process that starts inside."""
    script = """
        import contextlib, sys, torch, torch_reduce_ops as redux
        from concurrent.futures import ThreadPoolExecutor
        x = torch.randn(16, 30000)
        compiled = torch.compile(lambda x: x.sum(1), fullgraph=True)
        with ThreadPoolExecutor(1) as pool:
            for inside in map(int, sys.argv[1]):
                with redux.override_torch() if inside else contextlib.nullcontext():
                    for result in (pool.submit(compiled, x).result(), compiled(x)):
                        assert torch.equal(result, redux.sum(x, 1)) == bool(inside), inside
    """
    for order in ("010", "10"):
        run_python(order, script=script, TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
