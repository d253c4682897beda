"""A program: IPython's kernel, which also describes data frames and charts as E2B's SDKs expect."""

from __future__ import annotations

import json
import random
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from ipykernel.kernelapp import IPKernelApp
from IPython.core.formatters import BaseFormatter

ACTOR_ID = Path("/dev/ax/actor-id")


def frame_data(frame: Any) -> dict[str, list[Any]]:
    """Each column as a list. Through pandas's own JSON, which knows its dates and missing values."""
    options = {"orient": "values", "date_format": "iso", "double_precision": 15, "default_handler": str}
    return {str(name): json.loads(column.to_json(**options)) for name, column in frame.items()}


def chart_data(figure: Any) -> dict[str, Any] | None:
    from e2b_charts import chart_figure_to_chart  # Late: it loads matplotlib.

    try:
        chart = chart_figure_to_chart(figure)
        return json.loads(chart.model_dump_json()) if chart else None
    except Exception:  # It knows only some kinds of plot. Any other still comes as its picture.
        return None


class Described(BaseFormatter):
    """IPython's own tables by type will not do: choosing matplotlib's formats clears a figure from all."""

    _return_type = dict

    def __init__(self, module: str, kind: str, describe: Any) -> None:
        super().__init__()
        self._module, self._kind, self._describe = module, kind, describe

    def __call__(self, value: object) -> Any:
        kind = getattr(sys.modules.get(self._module), self._kind, ())
        return self._describe(value) if isinstance(value, kind) else None


class Reseeder:
    """Gives each clone or fork random numbers of its own, where it would repeat those of the others."""

    def __init__(self) -> None:
        self._seeded_for = ""

    def before_cell(self, _: object) -> None:
        with suppress(OSError):
            if (actor := ACTOR_ID.read_text()) != self._seeded_for:
                self._seeded_for = actor
                random.seed()
                if generator := sys.modules.get("numpy.random"):
                    generator.seed()


def main() -> None:
    application: Any = IPKernelApp.instance()
    application.initialize([*sys.argv[1:], "--HistoryManager.enabled=False"])
    application.shell.display_formatter.formatters |= {
        "e2b/data": Described("pandas", "DataFrame", frame_data),
        "e2b/chart": Described("matplotlib.figure", "Figure", chart_data),
    }
    application.shell.events.register("pre_run_cell", Reseeder().before_cell)
    application.start()


if __name__ == "__main__":
    main()
