"""Try 64 patches, each in a sandbox of its own, and run the project's tests on each.

This program knows only E2B's SDK (`pip install e2b`). With a cluster running:

    ax build -t markupsafe-task --egress '*' examples/swe_rollouts
    eval "$(ax e2b env)"
    python examples/swe_rollouts/rollouts.py
"""

import argparse
import asyncio
import itertools
import json
from pathlib import Path
from xml.etree import ElementTree

from e2b import AsyncSandbox, CommandExitException

PATCH = """\
--- a/src/markupsafe/_native.py
+++ b/src/markupsafe/_native.py
@@ -5,2 +5,4 @@
         .replace("<", "&lt;")
+        .replace("'", "{}")
+        .replace('"', "{}")
     )
"""


def candidates() -> list[str]:
    """What a model might propose. One of the 64 is right."""
    single = ("&#39;", "&apos;", "&#x27;", "&#039;", "&#39", "%27", "&rsquo;", "")
    double = ("&#34;", "&quot;", "&#x22;", "&#034;", "&#34", "%22", "&rdquo;", "")
    return [PATCH.format(*pair) for pair in itertools.product(single, double)]


async def attempt(template: str, patch: str) -> dict[str, object]:
    async with await AsyncSandbox.create(template, timeout=1800, allow_internet_access=False) as sandbox:
        await sandbox.files.write("/tmp/fix.patch", patch)
        await sandbox.commands.run(
            "sudo install -d -o nonroot /results && git apply /tmp/fix.patch", timeout=600
        )
        try:
            await sandbox.commands.run(
                "python3 -m pytest --quiet --junit-xml /results/tests.xml", timeout=900
            )
        except CommandExitException as failure:
            if failure.exit_code != 1:  # Only 1 means that tests failed.
                raise
        suite = ElementTree.fromstring(await sandbox.files.read("/results/tests.xml"))[0]
    counts = {name: int(suite.attrib[name]) for name in ("tests", "failures", "errors", "skipped")}
    return {"patch": patch, "resolved": not counts["failures"] + counts["errors"], **counts}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--template", default="markupsafe-task")
    parser.add_argument("--patches", type=int, default=64, help="how many of the 64 to try")
    parser.add_argument("--at-once", type=int, default=16, help="how many sandboxes exist at a time")
    parser.add_argument("--output", type=Path, default=Path("swe_rollouts.jsonl"))
    options = parser.parse_args()
    permits = asyncio.Semaphore(options.at_once)

    async def in_turn(patch: str) -> dict[str, object]:
        async with permits:
            return await attempt(options.template, patch)

    results = await asyncio.gather(*map(in_turn, candidates()[: options.patches]))
    options.output.write_text("".join(json.dumps(result) + "\n" for result in results))
    winners = [result["patch"] for result in results if result["resolved"]]
    print(f"{len(winners)} of {len(results)} patches passed. The results are in {options.output}.")
    print(*winners, sep="", end="")


if __name__ == "__main__":
    asyncio.run(main())
