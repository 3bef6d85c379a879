"""The examples and the code in the docs run, and the docs' links lead somewhere.

Each example and snippet asserts what it claims. A block that is marked `python` is run, and one that is
marked `py` is a fragment. The examples that need torchrun are run by integrations/test_distributed.py.
"""

import re
import runpy
from pathlib import Path

import pytest
import torch
from language_models import pretrained

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
PAGES_WITH_CODE = [page for page in PAGES if "```python" in page.read_text()]


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """Returns the anchors that GitHub makes from the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def replace_downloads_with_a_tiny_model(monkeypatch):
    """Makes `from_pretrained` return a Llama with random weights, and a tokenizer that needs no files."""
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=384,
        hidden_size=96,
        intermediate_size=200,
        num_hidden_layers=2,
        num_attention_heads=4,
        pad_token_id=0,
        eos_token_id=None,
    )

    def load_model(name, **options):
        return transformers.AutoModelForCausalLM.from_config(
            config, **{"dtype": torch.bfloat16} | options
        ).eval()

    def load_tokenizer(name, **options):
        return transformers.ByT5Tokenizer(**options)

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", load_model)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", load_tokenizer)


@pytest.mark.parametrize(
    "name",
    ["rms_norm", "merge_masks", "combine_experts", "llama_rms_norm", "message_passing", "bloom_filter"],
)
def test_example(name, device, capsys):
    if (device == "cuda") != torch.cuda.is_available():
        pytest.skip("the examples use the GPU if there is one")
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.filterwarnings("error:.*does not vouch")  # The example must run without our warnings.
def test_the_grpo_example_finds_a_mismatch_only_without_prepare(capsys):
    pretrained(pytest.importorskip("transformers").AutoTokenizer, "HuggingFaceTB/SmolLM2-135M-Instruct")
    runpy.run_path(str(ROOT / "examples" / "grpo.py"), run_name="__main__")
    without, prepared = re.findall(r"(\d+) of (\d+) log-probs differ", capsys.readouterr().out)
    assert int(without[0]) > 0 and int(prepared[0]) == 0 and int(prepared[1]) > 20


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    assert "assert" in code
    if "from_pretrained" in code:
        replace_downloads_with_a_tiny_model(monkeypatch)
    exec(compile(code, str(page), "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link
