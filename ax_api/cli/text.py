"""Text for the terminal, with control characters escaped."""

from __future__ import annotations

import codecs
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO

import click

NONE = "<none>"

# C0 and C1 controls, line separators, the marks that reorder text, and undecodable bytes.
_UNSAFE = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_CONTROL_IN_LINES = re.compile(f"[{_UNSAFE}]")
_CONTROL = re.compile(rf"[\t\n{_UNSAFE}]")
_COLOUR = re.compile(r"\x1b\[[0-9;:]*[mK]")


def _escape(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def printable(text: str) -> str:
    """One line, with control characters spelled out."""
    return _CONTROL.sub(_escape, text)


def printable_lines(text: str) -> str:
    """Like `printable`, but line feeds and tabs stay."""
    return _CONTROL_IN_LINES.sub(_escape, text)


def json_for_terminal(text: str) -> str:
    """The same JSON, with the control characters that JSON allows in strings escaped too."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def table(rows: Iterable[Sequence[object]], gap: int = 3) -> list[str]:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) + gap for column in zip(*cells, strict=True)]
    return ["".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{int(seconds // length)}{unit}"
    return f"{max(0, int(seconds))}s"


def since(unix_time: float) -> str:
    return age(time.time() - unix_time) if unix_time else "<unknown>"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    import difflib  # Late, to start quickly.

    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def report(line: str) -> None:
    """Print a line of progress or advice to stderr, so that stdout has only results."""
    with suppress(OSError):  # A closed terminal must not stop a shutdown half-way.
        click.echo(printable_lines(line), err=True)


class TerminalSanitizer:
    """Turns a byte stream into text without control codes."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._after_return = False

    def feed(self, data: bytes, final: bool = False) -> str:
        text = self._decoder.decode(data, final)
        if not text:
            return ""
        skip, self._after_return = self._after_return and text[0] == "\n", text[-1] == "\r"
        # A carriage return could hide what came before it, so each redraw of a progress bar gets a line.
        return printable_lines(re.sub("\r\n?", "\n", _COLOUR.sub("", text[int(skip) :])))


@contextmanager
def output_to(stream: TextIO, exact: bool = False) -> Iterator[Callable[[bytes], None]]:
    """A writer for a sandbox's output. It filters control codes for a terminal, unless `exact`."""
    sanitizer = TerminalSanitizer() if stream.isatty() and not exact else None

    def write(data: bytes, final: bool = False) -> None:
        stream.buffer.write(sanitizer.feed(data, final).encode() if sanitizer else data)
        stream.buffer.flush()

    yield write
    write(b"", final=True)
