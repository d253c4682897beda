from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bench.report.plots import PLOTS, draw

Result = dict[str, Any]


def write_report(folder: Path, benchmarks: Sequence[str]) -> Path:
    """Covers each benchmark's latest result, whichever run wrote it."""
    files = (folder / f"{name}.json" for name in benchmarks)
    results = {file.stem: json.loads(file.read_text()) for file in files if file.exists()}
    verdicts = [figure["met"] for result in results.values() for figure in result["figures"]]
    lines = ["# Benchmarks", "", f"Targets: {verdicts.count(True)} met, {verdicts.count(False)} missed."]
    machine = None
    for name, result in results.items():
        if result["machine"] != machine:
            machine = result["machine"]
            lines += ["", "Measured from here on with " + "; ".join(map(" ".join, machine.items())) + "."]
        lines += _section(folder, name, result)
    (page := folder / "report.md").write_text("\n".join(lines) + "\n")
    return page


def _section(folder: Path, name: str, result: Result) -> Iterator[str]:
    yield f"\n## {name}\n\n`python -m bench {name}`, {result['date']}, {result['seconds']} s."
    if result["quick"]:
        yield "\n**A `--quick` run: these figures only show that the benchmark works.**"
    if result["failure"]:
        yield f"\n**It failed:**\n\n```\n{result['failure']}\n```"
    if result["figures"]:
        yield "\n| Figure | Ours | Baseline | Ratio | Target |\n|---|---|---|---|---|"
        yield from map(_row, result["figures"])
    for note in result["series"].get("notes", ()):
        yield f"\n{note}"
    for title, data in result["series"].items():
        if title in PLOTS:
            file = folder / f"{title.replace(' ', '-')}.png"
            draw(title, data, file)
            yield f"\n![{title}]({file.name})"


def _row(figure: Result) -> str:
    baseline = ratio = target = ""
    if figure["baseline"] is not None:
        baseline = f"{_number(figure['baseline'])} {figure['unit']}".strip() + f", {figure['baseline_name']}"
        ratio = f"{_number(figure['ratio'])}x"
    for bound in ("at_most", "at_least"):
        if figure[bound] is not None:
            verdict = "met" if figure["met"] else "**missed**"
            target = f"{bound.replace('_', ' ')} {_number(figure[bound])}{'x' if ratio else ''}: {verdict}"
    cells = (figure["name"], f"{_number(figure['ours'])} {figure['unit']}".strip(), baseline, ratio, target)
    return f"| {' | '.join(cells)} |"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
