"""If a later torch lacks a private name, only the feature that needs it fails, and says so."""

import pytest
from support import run_python

SCRIPT = """
    import pkgutil, sys, pytest, torch
    *names, lost = sys.argv[1:]
    for owner, _, name in (each.rpartition(".") for each in names):
        delattr(pkgutil.resolve_name(owner), name)
    import torch_reduce_ops as redux

    def derivatives():
        return torch.func.grad(redux.sum)(x)[0] == 1

    def use_backend():
        with redux.use_backend("reference"):
            return redux.explain("sum", x).backend == "reference"

    def override_torch():
        with redux.override_torch():
            return x.sum() == 3

    x = torch.ones(3)
    with pytest.raises(RuntimeError, match=f"needs torch.* for {lost}.* lacks it"):
        globals()[lost]()
    assert [redux.sum(redux.add(x, x)) for _ in range(2)] == [6, 6] and x.sum() == 3
    assert use_backend() and override_torch()
"""


@pytest.mark.parametrize(
    "lacking",
    [
        "torch._C._after_autograd_keyset torch.nested._internal.nested_tensor.NestedTensor derivatives",
        "torch._C._is_fwd_grad_enabled torch._C._dynamo.guards._empty_strided_cpu derivatives",
    ],
    ids=lambda names: names.split()[0],
)
def test_a_missing_private_name(lacking):
    run_python(*lacking.split(), script=SCRIPT)
