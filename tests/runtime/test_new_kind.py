import re
from pathlib import Path

import torch
from support import run_python

import torch_reduce_ops


def test_a_new_kind_needs_no_change_to_the_package():
    run_python("runtime/toy_kind.py", GLOO_SOCKET_IFNAME="lo")


def test_the_runtime_names_no_operator():
    names = "|".join(name for name in torch_reduce_ops.__all__ if hasattr(torch.ops.redux, name))
    for path in (Path(torch_reduce_ops.__file__).parent / "_runtime").glob("*.py"):
        code = re.sub(r'""".*?"""', "", path.read_text(), flags=re.DOTALL)
        assert not re.search(rf'"({names})"|redux\.({names})\b', code), path
