import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_same_bits, namesake, run_python, sample

import torch_reduce_ops as redux

OPS = ["sum", "mean", "nansum", "prod", "vector_norm"]


def telling(device="cpu"):
    """Rows on which torch's order and ours differ."""
    return sample("prod", torch.float32, (16, 30000), 30000).to(device)


def is_overridden():
    x = telling()
    return torch.equal(x.sum(1), redux.sum(x, 1))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("op", OPS)
def test_functions_methods_and_out(device, op, mode):
    x, ours = telling(device), getattr(redux, op)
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
    grad, bias = telling(device), torch.zeros(16, 1, device=device, requires_grad=True)
    with redux.override_torch():
        (torch.zeros_like(grad) + bias).backward(grad)
    assert_same_bits(bias.grad, redux.sum(grad, 1, keepdim=True))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_other_calls_go_to_torch(device):
    x = telling(device)[:, :500].requires_grad_()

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
        for got, wanted in zip(results(), expected, strict=True):
            assert_same_bits(got, wanted)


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
    x = telling()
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
        x = telling(device)
        results = torch.compile(function, fullgraph=True)(x, x.new_empty(16))
    expected = [redux.sum(x, 1), redux.sum(x), *(getattr(redux, op)(x, dim=1) for op in OPS)]
    for got, wanted in zip(results, expected, strict=True):
        assert_same_bits(got, wanted)


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_backward(device):
    grad, bias = telling(device), torch.zeros(16, 1, device=device, requires_grad=True)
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
