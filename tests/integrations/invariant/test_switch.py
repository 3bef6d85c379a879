"""Entering and leaving `invariant`, its warnings, and audits."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import run_python

import torch_reduce_ops as redux
from torch_reduce_ops._runtime.covers import Cover


def is_covered():
    x = torch.randn(30, 3000)
    return torch.equal(x.cumsum(1), redux.cumsum(x, 1))


def transform():
    return torch.fft.rfft(torch.full((1,), 6.0))


def settings():
    import torch._inductor.config

    dumps = [torch._C._dispatch_dump(f"aten::{name}") for name in ("linear", "mm", "silu", "_fft_r2c")]
    return dumps, torch._inductor.config.emulate_precision_casts, torch.backends.mha.get_fastpath_enabled()


def test_nests_and_leaves_nothing_behind():
    redux.invariant()(is_covered)()  # The first entry leaves kernels that only pass calls on.
    before = settings()
    with pytest.raises(KeyError), redux.invariant():
        with redux.invariant(), redux.override_torch():
            assert is_covered() and settings()[1]
        with ThreadPoolExecutor(1) as pool:
            assert (
                redux.is_invariant()
                and pool.submit(is_covered).result()
                and pool.submit(settings).result()[1]
            )
        raise KeyError
    with redux.override_torch():
        assert not redux.is_invariant() and not is_covered()
        assert torch.ones(1, requires_grad=True).norm(3) == 1
    assert settings() == before


def test_set_invariant_and_the_decorator():
    assert redux.invariant()(is_covered)() and not is_covered()
    try:
        redux.set_invariant(True)
        redux.set_invariant(True, strict=True)
        with pytest.raises(RuntimeError, match="vouch"):
            transform()
    finally:
        redux.set_invariant(False)
    assert not redux.is_invariant() and not is_covered()
    with pytest.raises(TypeError, match="parentheses"):
        redux.invariant(is_covered)


def test_warns_once_and_strict_raises():
    with redux.invariant(strict=True):
        with pytest.raises(RuntimeError, match="aten::_fft_r2c"):
            transform()
        with redux.invariant(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert transform().eq(6).all() and transform().eq(6).all()
        assert [("aten::_fft_r2c" in str(warning.message), warning.filename) for warning in caught] == [
            (True, __file__)
        ]
        x = torch.ones(4, 4)
        for call in (
            lambda: x.cfloat() @ x.cfloat(),
            lambda: x.norm(3),
            lambda: x.logcumsumexp(0),
            lambda: x.to_sparse() @ x,
        ):
            with pytest.raises(RuntimeError, match="vouch"):
                call()
        assert x.long().trace() == 4 and torch.multinomial(x, 1).shape == (4, 1)


def test_a_cover_that_passes_a_call_on_is_asked_only_once(monkeypatch):
    x, index, values = torch.zeros(4), torch.tensor([[0, 0]]), torch.ones(1, 2)
    asked, accepts = [], Cover.accepts

    def record_and_accept(cover, args, kwargs):
        asked.append(cover.overload)
        return accepts(cover, args, kwargs)

    with redux.invariant(strict=True):
        monkeypatch.setattr(Cover, "accepts", record_and_accept)
        x[index] = values
    assert asked.count("_index_put_impl_") == 1


def test_strict_raises_in_compiled_code(fresh_compiler):
    compiled, x = torch.compile(lambda x: x.logcumsumexp(0) + 1, backend="aot_eager"), torch.ones(4)
    compiled(x)
    with redux.invariant(strict=True), pytest.raises(RuntimeError, match="aten::logcumsumexp"):
        compiled(x)


def test_audit():
    x = torch.randn(1, 2, 40, 40, requires_grad=True)

    def model():
        return F.layer_norm(F.scaled_dot_product_attention(x, x, x) @ x, [40]).softmax(-1).cumsum(-1)

    expected = model()
    with redux.audit() as report:
        # Defined only now, as in a script that imports its packages after the audit has begun.
        doubled = torch.library.custom_op(
            "test_audit::doubled", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor"
        )
        result = model()
        assert torch.equal(result, expected) and not redux.is_invariant()
        result.sum().backward()
        transform(), transform(), doubled(x.detach()), redux.sum(x)
    assert report.uncovered == {"aten::_fft_r2c", "test_audit::doubled"}
    line = transform.__code__.co_firstlineno + 1
    assert str(report).splitlines()[1].split() == ["aten::_fft_r2c", "2", f"{__file__}:{line}"]


@pytest.mark.parametrize("cpp_runtime", [True, False], ids=["C++ runtime", "only Python"])
def test_entering_and_leaving_while_other_threads_run_torch(cpp_runtime):
    run_python(
        script=f"""
        import threading, torch
        from concurrent.futures import ThreadPoolExecutor
        if not {cpp_runtime}:
            torch.__version__ += ".other"
        import torch_reduce_ops as redux

        done, rows = threading.Event(), torch.randn(16, 3000)
        before = rows.cumsum(1)

        def work():
            layers = torch.nn.Sequential(torch.nn.Conv1d(2, 2, 1), torch.nn.Linear(8, 8), torch.nn.SiLU())
            while not done.wait(0.001):
                layers(torch.ones(2, 8)).softmax(-1).sum().backward()

        with ThreadPoolExecutor(2) as pool:
            threads = [pool.submit(work) for _ in range(2)]
            try:
                for _ in range(10):
                    with redux.invariant():
                        assert torch.equal(rows.cumsum(1), redux.cumsum(rows, 1))
            finally:
                done.set()
            for thread in threads:
                thread.result()
        assert torch.equal(rows.cumsum(1), before)
        """
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("strict", [False, True])
def test_an_allowed_operator_neither_warns_nor_raises(strict):
    with redux.invariant(strict, allow=["aten::logcumsumexp"]):
        with redux.audit() as report:
            torch.ones(3).logcumsumexp(0)
        assert report.uncovered == {"aten::logcumsumexp"}
        with pytest.raises((RuntimeError, RuntimeWarning), match="aten::_fft_r2c"):
            torch.fft.rfft(torch.ones(4))
        with (
            redux.invariant(strict=True),
            pytest.raises(RuntimeError, match=r"allow=\['aten::logcumsumexp'\]"),
        ):
            torch.ones(3).logcumsumexp(0)
    for allow in "aten::logcumsumexp", [torch.ops.aten.logcumsumexp], None:
        with pytest.raises(TypeError, match="allow must be a list of names"):
            redux.invariant(allow=allow)
