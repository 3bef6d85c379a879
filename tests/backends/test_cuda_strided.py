"""The `cuda` backend's strided kernel: each of its walks, with every reducer."""

import math
import random
from contextlib import nullcontext
from importlib.util import find_spec

import pytest
import torch
from layouts import STRIDED_VIEWS
from samples import OPS_AND_DTYPES
from support import H100, SMALL_GPU, Fenced, Target, name_of, on_a_small_gpu, peak_bytes, problem_of

import torch_reduce_ops as redux
from torch_reduce_ops._operators.reduce.cuda import strided
from torch_reduce_ops._operators.reduce.problem import ViewProblem, view_of

CUDA = Target("cuda", "cuda")
needs_the_library = pytest.mark.skipif(
    find_spec("torch_reduce_ops._backends._cuda_kernels") is None, reason="the cuda backend was not built"
)


@pytest.fixture(params=[nullcontext, on_a_small_gpu], ids=["this GPU", "a small GPU"])
def _real_and_small_gpu(request):
    with redux.use_backend("cuda"), request.param():
        yield


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "dtype"), OPS_AND_DTYPES, ids=name_of)
@redux.use_backend("cuda")
def test_every_reducer(op, dtype):
    for layout in STRIDED_VIEWS.values():
        if layout.suits(op):
            CUDA.check(op, layout.make(op, dtype, "cuda"), dim=layout.dim)


@pytest.mark.gpu
@pytest.mark.usefixtures("_real_and_small_gpu")
@pytest.mark.parametrize("name", STRIDED_VIEWS)
def test_the_order_is_kept_into_a_fenced_out(name):
    layout = STRIDED_VIEWS[name]
    for source, dtype, step in ((torch.bfloat16, torch.float32, 1), (torch.float32, torch.float64, 2)):
        input, options = layout.make("mean", source, "cuda"), {"dim": layout.dim, "dtype": dtype}
        assert redux.explain("mean", input, **options).kernel in ("strided", "strided + fold")
        fenced = Fenced(CUDA.check("mean", input, **options), "cuda", step, offset=1)
        CUDA.check("mean", input, out=fenced.out, **options)
        fenced.assert_intact()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3001, 5003), (77, 2**18 + 9), (2**17 + 1, 257)], ids=name_of)
def test_large_views_are_read_in_place(shape):
    x = torch.randn(shape, device="cuda")
    for view in (x.t(), x.t().contiguous().t(), x[:, ::2], x.view(-1)[::2]):
        with redux.use_backend("cuda"):
            CUDA.check("sum", view)
            assert peak_bytes(lambda view=view: redux.sum(view), "cuda") <= view.nbytes // 50


def scratch_for(op, dtype, shape, strides, dims, gpu, monkeypatch):
    """Returns the scratch bytes that C++ plans for a view on this GPU, which need not be present."""
    monkeypatch.setattr(strided, "compiled_for", lambda _: gpu)
    recipe = problem_of(op, torch.empty(2, dtype=dtype)).recipe
    return strided.scratch_bytes(ViewProblem(torch.device("cuda", 0), recipe, view_of(shape, strides, dims)))


@needs_the_library
@pytest.mark.parametrize("gpu", [H100, SMALL_GPU])
def test_scratch_is_small(gpu, monkeypatch):
    rng = random.Random(0)
    for _ in range(3000):
        (op, dtype), rank = rng.choice(OPS_AND_DTYPES), rng.randint(1, 4)
        shape = [int(2 ** rng.uniform(0, 30 / rank)) for _ in range(rank)]
        strides = torch.empty_permuted(shape, rng.sample(range(rank), rank), device="meta").stride()
        dims = rng.sample(range(rank), rng.randint(1, rank))
        scratch = scratch_for(op, dtype, shape, strides, dims, gpu, monkeypatch)
        assert 0 <= scratch <= 0.02 * math.prod(shape) * dtype.itemsize + 2**20, (op, shape, strides, dims)


@needs_the_library
@pytest.mark.parametrize(
    ("shape", "strides"),
    [((2**16, 2**15), (0, 1)), ((2, 99), (2**32, 1)), ((2, 2, 2, 2, 2), (1, 3, 9, 27, 81))],
    ids=["elements", "span", "dims"],
)
def test_a_view_beyond_its_32_bit_indices_or_four_dims_is_refused(shape, strides, monkeypatch):
    assert scratch_for("sum", torch.float32, shape, strides, range(len(shape)), H100, monkeypatch) < 0
