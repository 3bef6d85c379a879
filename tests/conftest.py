import interpreter
import pytest
import support
import torch
from support import TARGETS

import torch_reduce_ops


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the slow tests; see CONTRIBUTING.md")


def pytest_configure(config):
    support.may_start_processes = not config.getoption("quick")


def _quick_items(items):
    """Leaves out what is slow, huge or compiled, and all but a test's first case in Triton's interpreter."""
    interpreted = set()
    for item in items:
        if any(map(item.get_closest_marker, ("slow", "huge"))) or "fresh_compiler" in item.fixturenames:
            continue
        if "target" in item.fixturenames and item.callspec.params["target"].interpreted:
            if item.function in interpreted:
                continue
            interpreted.add(item.function)
        yield item


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        items[:] = _quick_items(items)
    if not torch.cuda.device_count():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def _same_start(monkeypatch):
    monkeypatch.delenv("REDUX_BACKEND", raising=False)
    torch.manual_seed(0)


@pytest.fixture(params=[target.param() for target in TARGETS])
def target(request):
    """Each backend in turn, forced. One that should be there and is not fails its tests."""
    if request.param.interpreted:
        interpreter.hasten()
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
