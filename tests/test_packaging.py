import re
from pathlib import Path

import torch_reduce_ops as redux


def test_installing_replaces_no_package_of_the_user():
    project = (Path(__file__).parents[1] / "pyproject.toml").read_text()
    assert re.search(r"^dependencies = (\[.*?\])", project, re.MULTILINE)[1] == '["torch>=2.11"]'


def test_the_version():
    assert re.fullmatch(r"\d+\.\d+\.\d+", redux.__version__)
