"""Code that never passes torch's dispatcher is either covered all the same, or reported."""

import pytest
import torch
from support import assert_same_bits, run_python
from torch.nn.attention.flex_attention import flex_attention

import torch_reduce_ops as redux

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.parametrize("switch", [redux.override_torch, redux.invariant])
def test_compiled_nanmean(device, switch):
    x = torch.randn(300, 1000, device=device)
    x[x > 1] = torch.nan
    with switch():
        assert_same_bits(torch.compile(lambda x: x.nanmean(1), fullgraph=True)(x), x.nanmean(1))


@torch.no_grad()
def test_compiled_flex_attention_is_reported(device):
    x, compiled = (
        torch.randn(1, 2, 128, 16, device=device),
        torch.compile(flex_attention, backend="aot_eager"),
    )
    with (
        redux.invariant(strict=True),
        pytest.raises(RuntimeError, match=r"does not vouch for .*flex_attention"),
    ):
        compiled(x, x, x)
    with redux.audit() as report:
        compiled(x, x, x)
    assert "higher_order::flex_attention" in report.uncovered


def test_a_function_from_aot_compile_is_reported_unless_it_was_made_inside():
    run_python(
        script="""
        import pytest, torch, torch_reduce_ops as redux

        def prefix_sums(x):
            return x.cumsum(0)

        def compiled():
            return torch.compile(prefix_sums, fullgraph=True, backend="aot_eager").aot_compile(((x,), {}))

        torch._dynamo.config.enable_aot_compile = True
        x = torch.randn(3000)
        before = compiled()
        with redux.invariant(strict=True):
            with pytest.raises(RuntimeError, match="aot_compile made it outside invariant"):
                before(x)
            assert torch.equal(compiled()(x), redux.cumsum(x, 0))
        """
    )


@pytest.mark.gpu
def test_a_cuda_graph_is_reported_unless_it_was_captured_inside():
    x = torch.randn(3000, device="cuda")

    def captured():
        x.cumsum(0)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return graph, x.cumsum(0)

    before, _ = captured()
    with redux.invariant(strict=True):
        with pytest.raises(RuntimeError, match="captured outside invariant"):
            before.replay()
        inside, result = captured()
        inside.replay()
    assert_same_bits(result, redux.cumsum(x, 0))


def test_a_compiler_that_lacks_a_private_name_is_refused():
    run_python(
        script="""
        import pytest, torch, torch_reduce_ops as redux
        from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode as Mode

        def rename(name):
            return "layers" if name == "decomp_layers" else name

        for method in (Mode.__init__, Mode.__torch_dispatch__):
            method = getattr(method, "__wrapped__", method)
            method.__code__ = method.__code__.replace(co_names=tuple(map(rename, method.__code__.co_names)))
        with pytest.raises(RuntimeError, match="decomp_layers"), redux.invariant():
            torch.compile(lambda x: x.cumsum(0), backend="aot_eager")(torch.randn(3000))
        """
    )


def test_the_warning_for_an_all_reduce_names_accumulate():
    run_python(
        script="""
        import pytest, torch, torch.distributed as dist, torch_reduce_ops as redux

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        with redux.invariant(), pytest.warns(RuntimeWarning, match="number of ranks.*distributed.accumulate"):
            dist.all_reduce(torch.ones(3))
        """
    )
