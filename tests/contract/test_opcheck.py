import pytest
import torch
from samples import DTYPES, sample


@pytest.mark.parametrize("op", ["add", *DTYPES])
def test_opcheck_on_a_permuted_input(target, op):
    dtype = torch.int32 if op.startswith("bitwise") else torch.float32
    input = sample("sum", dtype, (4, 5, 6)).to(target.device).permute(2, 0, 1)
    rest = {"add": (input[:, :1].clone(),), "vector_norm": (2, [1]), "argmax": (1,), "argmin": (1,)}.get(
        op, ([1],)
    )
    packet = getattr(torch.ops.redux, op)
    out = torch.empty_like(target.run(op, input, *rest))
    # What is traced does not depend on the backend, and tracing is slow.
    only = {} if target.fast else {"test_utils": ("test_schema", "test_faketensor")}
    torch.library.opcheck(packet.out, (input, *rest), {"out": out}, **only)
    torch.library.opcheck(packet.default, (input.requires_grad_(input.is_floating_point()), *rest), **only)
