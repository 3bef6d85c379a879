import pytest
import torch
from support import TARGETS

import torch_reduce_ops


def pytest_collection_modifyitems(items):
    if not torch.cuda.device_count():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def _same_start(monkeypatch):
    monkeypatch.delenv("REDUX_BACKEND", raising=False)
    torch.manual_seed(0)


def _hasten_the_interpreter(monkeypatch):
    """It patches the language anew for each nested call, which takes over half its time."""
    from triton.runtime import interpreter

    if not hasattr(interpreter, "_patch_lang"):
        return
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


@pytest.fixture(params=[target.param() for target in TARGETS])
def target(request, monkeypatch):
    """Each backend in turn, forced. One that should be there and is not fails its tests."""
    if request.param.interpreted:
        _hasten_the_interpreter(monkeypatch)
    with torch_reduce_ops.use_backend(request.param.backend):
        yield request.param


@pytest.fixture(
    params=[target.param() for target in TARGETS if target.on_gpu and target.backend != "reference"]
)
def gpu_target(request):
    with torch_reduce_ops.use_backend(request.param.backend):
        yield request.param


@pytest.fixture(
    params=[each.param() for each in TARGETS if each.backend != "reference" and not each.interpreted]
)
def kernel_target(request):
    """For inputs of gigabytes: `reference` would need many times as much, and the interpreter hours."""
    with torch_reduce_ops.use_backend(request.param.backend):
        yield request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Each device, with the selector's own choice of backend."""
    return request.param


@pytest.fixture
def fresh_compiler():
    """A graph cached on disk would hide a change to a fake kernel or a derivative."""
    torch.compiler.reset()
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield
