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


def test_compares_two_reports(tmp_path):
    for name, (small, large, host) in {"old": (1, 10, 4), "new": (2, 80, 3)}.items():
        cases = [
            {"case": "sum f32 [3]", "microseconds": {"auto": small, "eager": 1}},
            {"case": "sum f32 [9]", "microseconds": {"auto": large, "eager": 1}},
        ]
        report = {"seed": 7, "cases": cases, "host": {"add": {"cpu": host, "torch": 1}}}
        (tmp_path / name).write_text(json.dumps(report))
    done = run_python("-m", "benchmarks.against", tmp_path / "old", tmp_path / "new", PYTHONPATH=ROOT)
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert lines[2:] == [
        "| host | 1 | 0.750 | 0.75 | add (cpu) |",
        "| sum | 2 | 4.000 | 8.00 | sum f32 [9] (auto) |",
    ]


def test_draws_a_plot(tmp_path):
    pytest.importorskip("matplotlib")
    options = ["--device", "cpu", "--peers", "eager", "--json", str(tmp_path / "times.json")]
    cases, path = ["sum f32 16384x[1024]", "sum f32 1x[16777216]"], tmp_path / "plot.svg"
    run_python("-m", "benchmarks", *cases, *options, "--plot", str(path), PYTHONPATH=ROOT)
    assert all(label in path.read_text() for label in ("float32", "floor", "torch_reduce_ops"))


def test_runs_every_suite_of_the_row_operators(tmp_path):
    script = """
        from functools import partial
        from benchmarks import __main__, host

        host.host_microseconds = partial(host.host_microseconds, count=1)
        __main__.main()
    """
    suites, report = ["rows", "rows-backward", "rows-few", "rows-sweep"], tmp_path / "times.json"
    small = r"Mx\[(128|768|4096)\]|^cross_entropy bf16 1x\[4096| (Mx)?\[\d\d?\](xM|x\d\d?)?$"
    options = ["--device", "cpu", "--peers", "eager,quack,liger", "--fill", "0.01", "--seed", "3"]
    arguments = [*suites, "rows-host", "-k", small, *options, "--json", str(report)]
    done = run_python(*arguments, script=script, PYTHONPATH=ROOT)
    assert all(f"## {suite}\n" in done.stdout for suite in suites)
    assert all(text in done.stdout for text in ("seed 3", "auto / floor", "auto / eager"))
    saved = json.loads(report.read_text())
    measured = {each["case"]: each for each in saved["cases"]}
    assert all(set(each["microseconds"]) == {"auto", "eager"} for each in measured.values())
    assert {case.split()[0] for case in measured} == {call.split(",")[0] for call in saved["rows-host"]}
    matrix, weight = 40 * 128 * 2, 128 * 2
    assert measured["rms_norm bf16 Mx[128]"]["moved_bytes"] == 2 * matrix + weight
    assert measured["rms_norm bf16 Mx[128] backward"]["moved_bytes"] == 3 * matrix + 2 * weight


def test_a_refusal_leaves_an_empty_cell_and_a_killed_run_keeps_its_results(tmp_path):
    script = """
        import os
        from benchmarks import __main__, contenders, rows

        def refuse(*inputs):
            raise AssertionError("too long a row")

        def peer(case, name, device):
            if case.op == "var":
                os._exit(9)
            return refuse if name == "quack" else rows.eager(case)

        contenders.peer = peer
        __main__.main()
    """
    cases, report = ["cross_entropy f32 4x[8]x3 backward", "var f32 4x[8]"], tmp_path / "times.json"
    options = ["--device", "cpu", "--peers", "quack,liger", "--json", str(report)]
    done = run_python(*cases, *options, script=script, check=False, PYTHONPATH=ROOT)
    assert done.returncode == 9 and "too long a row" in done.stderr and ", liger " in done.stderr
    (measured,) = json.loads(report.read_text())["cases"]
    assert set(measured["microseconds"]) == {"auto", "liger"}


def test_sweeps_follow_their_seed_and_summaries_find_the_worst_case():
    script = """
        from benchmarks.cases import ROW_OPS, SWEEPS, Case
        from benchmarks.measure import Measurement
        from benchmarks.tables import summary_table

        sweep = SWEEPS["rows-sweep"]
        assert sweep(1) == sweep(1) != sweep(2)
        for seed in range(10):
            cases = [Case.parse(text) for text in sweep(seed)]
            assert {case.dims[0] == len(case.shape) - 1 for case in cases} == {True, False}
            for op in ROW_OPS:
                lengths = [case.shape[case.dims[0]] for case in cases if case.op == op]
                assert 8 <= min(lengths) <= 17 and 131071 <= max(lengths) <= 262144

        times = {"auto": 4, "eager": 8, "compiled": 2}
        after_torch = {"auto": 3, "eager": 1, "compiled": 6}
        each = [("a", 4, times, {}), ("b", 1, times, {}), ("small", 0.1, times, after_torch)]
        print(summary_table([Measurement(case, 0, "", *rest) for case, *rest in each], ["auto"]))
    """
    lines = [" ".join(line.split()) for line in run_python(script=script, PYTHONPATH=ROOT).stdout.split("\n")]
    assert "| auto / floor | 2 | 2.00 | 4.00 | b |" in lines
    assert "| auto / better of eager and compiled, after torch | 1 | 3.00 | 3.00 | small |" in lines


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sum f32 3x4"], "brackets"),
        (["--backends", "fast"], "choose from"),
        (["rms_norm f32 [3]x4"], "last dims"),
    ],
)
def test_refuses_what_it_cannot_run(arguments, message):
    done = run_python("-m", "benchmarks", *arguments, check=False, PYTHONPATH=ROOT)
    assert done.returncode == 2 and message in done.stderr


def test_runs_the_studies_against_torch(tmp_path):
    script = """
        import transformers
        from functools import partial
        from benchmarks import __main__, compare, everyday, groups, host, model, products

        sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=1000, **sizes)
        model._model = lambda device: transformers.LlamaForCausalLM(config)
        host.host_microseconds = partial(host.host_microseconds, count=1)
        compare.copies_to_rotate = products.copies_to_rotate = lambda size: 1
        products._WEIGHTS_ON_THE_CPU, products._ROWS_ON_THE_CPU = ((8, 8),), (1, 4)
        groups._SMALLER_ON_THE_CPU = 400
        everyday._CALLS = [each._replace(shape=(2, 3, 4, 5)) for each in everyday._CALLS]
        everyday.random_calls = partial(everyday.random_calls, count=2)
        __main__.main()
    """
    studies = ["products", "kinds-host", "groups", "model", "accumulate"]
    studies += ["host", "everyday", "layouts", "override"]
    run_python(
        *studies, "--device", "cpu", "--json", str(tmp_path / "times.json"), script=script, PYTHONPATH=ROOT
    )
    saved = json.loads((tmp_path / "times.json").read_text())
    assert (
        all(saved[each] for each in studies)
        and saved["model"]["of the last 8, by decoding them"]["auto"] == 0
    )


def test_runs_the_suites_of_attention(tmp_path):
    script = """
        from benchmarks import __main__, attention, attention_timing, llama_decoding as llama

        attention_timing.copies_to_rotate = lambda size: 1
        attention._LLAMA = heads = attention.Heads(2, 1, 8)
        for name in ("DECODING", "DECODING_NOT_TUNED_ON", "PREFILL", "DROPOUT"):
            setattr(attention, f"_{name}", [(heads, 2, 9)])
        attention._PREFILL_ON_THE_CPU = attention._DECODING_ON_THE_CPU = [(heads, 1, 5)]
        attention._PAGE_SIZES, attention._SKEWED, attention._PACKED = (2, 3), [(1100, 1)], [(heads, 2, 9)]
        attention._WINDOWS, attention._QUERIES_PAST_THE_WINDOW = [(heads, 3)], 4
        llama._LAYERS, llama._HEAD_SIZE, llama._FEED_FORWARD, llama._VOCABULARY = 1, 2, 8, 8
        llama._CASES = [(2, 5)]
        __main__.main()
    """
    parts = ["decoding", "decoding-odd", "prefill", "packed", "windows", "dropout"]
    suites, report = [*(f"attention-{part}" for part in parts), "llama-decoding"], tmp_path / "times.json"
    options = ["-k", "^(?!.*by mask)", "--device", "cpu", "--json", str(report)]
    done = run_python(*suites, "attention", *options, script=script, PYTHONPATH=ROOT)
    saved = json.loads(report.read_text())
    assert all(next(iter(saved[suite].values()))["auto"] > 0 for suite in (*suites, "attention-cpu"))
    paged = saved["attention-decoding"]["decode 2x9, 2/1 heads of 8, pages of 2"]
    assert paged["auto / target"] == paged["auto"] / max(1.35 * paged["flash"], paged["flash"] + 8)
    assert "worst, causal, backward alone" in saved["attention-prefill"]
    assert all(row.endswith("by window_size") for row in saved["attention-windows"])
    assert "varlen_attn on 2 sequences in 9 tokens, 2/1 heads of 8 is left out" in done.stderr


def test_runs_the_cliffs(tmp_path):
    script = """
        from benchmarks import __main__, cliff_calls, cliffs

        cliff_calls.SMALLER_ON_THE_CPU = 4096
        cliffs._TURNS = cliffs._ROUNDS = cliffs._MOST_CALLS_A_ROUND = 1
        __main__.main()
    """
    run_python(
        "cliffs", "--device", "cpu", "--json", str(tmp_path / "times.json"), script=script, PYTHONPATH=ROOT
    )
    saved = json.loads((tmp_path / "times.json").read_text())["cliffs"]
    assert (
        sum(row.get("peak / torch's", 0) > 0 for row in saved.values()) >= 40
        and "entering and leaving" in saved
    )
