import json
from pathlib import Path

import pytest
from support import run_python

ROOT = str(Path(__file__).parents[1])


def test_prints_a_table_and_writes_json(tmp_path):
    cases, report = (
        ["sum f32 64x[100]", "or i64 [8]x64 misaligned", "add f16 32x32 transposed"],
        tmp_path / "times.json",
    )
    options = ["--device", "cpu", "--peers", "eager,numpy", "--json", str(report)]
    done = run_python("-m", "benchmarks", *cases, "-k", "sum|or", *options, PYTHONPATH=ROOT)
    measured = json.loads(report.read_text())["cases"]
    assert [each["case"] for each in measured] == cases[:2]
    assert all(set(each["microseconds"]) == {"auto", "eager", "numpy"} for each in measured)
    assert cases[1] in done.stdout and "[2/2]" in done.stderr


def test_draws_a_plot(tmp_path):
    pytest.importorskip("matplotlib")
    options = ["--device", "cpu", "--peers", "eager", "--json", str(tmp_path / "times.json")]
    cases, path = ["sum f32 16384x[1024]", "sum f32 1x[16777216]"], tmp_path / "plot.svg"
    run_python("-m", "benchmarks", *cases, *options, "--plot", str(path), PYTHONPATH=ROOT)
    assert all(label in path.read_text() for label in ("float32", "floor", "torch_reduce_ops"))


@pytest.mark.parametrize(
    ("arguments", "message"), [(["sum f32 3x4"], "brackets"), (["--backends", "fast"], "choose from")]
)
def test_refuses_what_it_cannot_run(arguments, message):
    done = run_python("-m", "benchmarks", *arguments, check=False, PYTHONPATH=ROOT)
    assert done.returncode == 2 and message in done.stderr
