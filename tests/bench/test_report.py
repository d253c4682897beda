import json
from dataclasses import asdict

from bench.harness import Figure
from bench.report import write_report

SERIES = {
    "latency by tier": {"running": [0.002, 0.003], "cached": [0.1, 0.2], "bare": [0.1, 0.15]},
    "throughput against load": {"offered": [2, 4, 8], "served": [2, 4, 4]},
    "density": {"actors": [10, 20], "ours": [500, 510], "resident": [250, 500]},
    "cost against size": {"MiB": [1, 2], "seconds": {step: [1, 2] for step in "abcd"}},
    "notes": ["The peer did not run."],
}


def test_the_report_shows_misses_failures_quick_runs_and_each_machine(tmp_path):
    missed = Figure("one", "wake", "ms", 2000, 1000, "bare", at_most=1.3)
    figures = [asdict(missed) | {"ratio": missed.ratio, "met": missed.met}]
    common = {"date": "today", "seconds": 1, "quick": False, "failure": "", "figures": [], "series": {}}
    results = {
        "one": common | {"machine": {"CPU": "2 cores"}, "figures": figures, "series": SERIES},
        "two": common | {"machine": {"CPU": "8 cores"}, "quick": True, "failure": "it broke"},
    }
    for name, result in results.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(result))

    one, two = write_report(tmp_path, ["one", "two", "never run"]).read_text().split("8 cores")
    assert "0 met, 1 missed" in one and "2 cores" in one and "The peer did not run." in one
    assert "| wake | 2,000 ms | 1,000 ms, bare | 2x | at most 1.3x: **missed** |" in one
    assert "--quick" in two and "it broke" in two and "--quick" not in one
    plots = list(tmp_path.glob("*.png"))
    assert len(plots) == 4 and all(f"]({plot.name})" in one for plot in plots)
