import re
import runpy
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()
]


@pytest.mark.parametrize(
    "name",
    ["rms_norm", "merge_masks", "combine_experts", "llama_rms_norm", "message_passing", "bloom_filter"],
)
def test_example(name, device, capsys):
    if (device == "cuda") != torch.cuda.is_available():
        pytest.skip("the examples use the GPU if there is one")
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page):
    """Each example asserts what it claims."""
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    assert "assert" in code
    exec(compile(code, str(page), "exec"), {})
