"""`python -m bench [--quick] [NAME ...]`. Run it on a machine that is doing nothing else."""

from __future__ import annotations

import importlib
import json
import os
import tempfile
from dataclasses import asdict
from pathlib import Path

import click

os.environ.update(AWS_EC2_METADATA_DISABLED="true", GRPC_ENABLE_FORK_SUPPORT="0")

from bench.harness import Bench
from bench.seaweed import seaweed
from substrate.provision.cache import cache_dir, remove_tree

RESULTS = Path(__file__).parent / "results"
BENCHMARKS = ("small_server", "large_heap", "command", "workspaces", "agents", "forks", "python_class")


@click.command(help=__doc__)
@click.option("--quick", is_flag=True, help="Few rounds, only to see that it works.")
@click.argument("names", nargs=-1)
def main(quick: bool, names: tuple[str, ...]) -> None:
    RESULTS.mkdir(exist_ok=True)
    cache_dir().mkdir(parents=True, exist_ok=True)
    for name in names or BENCHMARKS:
        print(name, flush=True)
        scratch = Path(tempfile.mkdtemp(prefix="bench-", dir=cache_dir()))
        try:
            with seaweed(scratch) as s3:
                os.environ.update(s3.environ)
                bench = Bench(s3, scratch, quick, name)
                importlib.import_module(f"bench.{name}").run(bench)
        finally:
            remove_tree(scratch)
        figures = [asdict(figure) | {"ratio": figure.ratio, "met": figure.met} for figure in bench.figures]
        result = {"quick": quick, "figures": figures, "series": bench.series}
        (RESULTS / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
