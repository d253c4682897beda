"""How commands are framed for a shell, and how their output is told apart. No I/O.

The shell is interactive, though it has no terminal, because only such a shell survives a syntax error and
can abandon a command half-way. Each command's output lies between two markers on both streams.
"""

from __future__ import annotations

import re
import shlex

from substrate.client.process import Capture

# Descriptors 8 and 9 keep the real streams, wherever a command points 1 and 2.
_LAUNCH = """echo "$1" >"$2"
exec 8>&1 9>&2
command -v bash >/dev/null && exec bash --norc --noprofile --noediting +H +o history -i
exec sh -i
"""

# Begin and end hand `$?` on. The note tells the interrupter the shell's pid and its newest background job.
_PRELUDE = r"""{{ trap 'kill -INT $$' USR1
__ax_mark() {{ command printf '\036%s %03d\036' "$@" >&8; command printf '\036%s %03d\036' "$@" >&9; }}
__ax_note() {{ command echo "$$ ${{!:-0}}" >|{note} || :; }}
__ax_begin() {{ __ax_note; __ax_mark "$1" 999; return "${{__ax_status:-0}}"; }}
__ax_end() {{ __ax_status=$?; PS1= PS2=; __ax_mark "$1" "$__ax_status"; return "$__ax_status"; }}
}} 2>/dev/null
"""
_BEGIN = 999

# The trap runs once the shell's foreground child is dead, and abandons the rest of the command.
# Jobs that earlier commands left in the background have lower pids, and are spared.
# Nothing is stopped before it is killed: gVisor would then hang up on the whole process group.
_INTERRUPT = r"""read -r shell floor <"$1" || exit
kill -USR1 "$shell"
doomed=' ' grew=1
while [ "$grew" ]; do
    grew=
    for file in /proc/[0-9]*/stat; do
        read -r line <"$file" || continue
        pid=${line%% *}
        set -- ${line##*) }
        case $doomed in
            *" $pid "*) continue ;;
            *" $2 "*) ;;
            *) [ "$2" = "$shell" ] && [ "$pid" -gt "$floor" ] || continue ;;
        esac
        doomed="$doomed$pid " grew=1
    done
done
kill -KILL $doomed
"""


def launcher(number: int, number_file: str) -> list[str]:
    return ["sh", "-c", _LAUNCH, "sh", str(number), number_file]


def frame(command: str, nonce: str, note: str) -> str:
    """The shell's input for one command. It ends twice, since an error may abandon the first line."""
    begin = f"__ax_command={shlex.quote(command)}; {{ __ax_begin {nonce} && :; }} 2>/dev/null"
    # Sourcing keeps bash from chatting about jobs and its missing terminal.
    run = ". /proc/self/fd/0 <<'END' >&8 2>&9 8>&- 9>&-"
    script = 'command eval "$__ax_command" </dev/null\nEND\n'
    return f"{_PRELUDE.format(note=shlex.quote(note))}{begin}; {run}; {end(nonce)}{script}{end(nonce)}"


def end(nonce: str) -> str:
    return f"{{ __ax_end {nonce} && :; }} 2>/dev/null\n"


def interrupter(note: str) -> list[str]:
    return ["sh", "-c", _INTERRUPT, "interrupt", note]


class Framed(Capture):
    """Keeps what lies between a command's markers in one stream."""

    def __init__(self, nonce: str, inner: Capture) -> None:
        super().__init__()
        self.inner = inner
        self.began = False
        self.status: int | None = None
        self._opening = f"\x1e{nonce} ".encode()
        self._marker = re.compile(re.escape(self._opening) + rb"(\d{3})\x1e")
        self._held = b""

    def add(self, data: bytes) -> None:
        self._held += data
        while self.status is None and (marker := self._marker.search(self._held)):
            self._release(marker.start())
            self._held = self._held[len(marker[0]) :]
            if int(marker[1]) == _BEGIN:
                self.began = True
            else:
                self.status = int(marker[1])
        start = self._held.rfind(b"\x1e", -len(self._opening) - 3)
        may_be_marker = start >= 0 and self._opening.startswith(self._held[start:][: len(self._opening)])
        self._release(start if may_be_marker else len(self._held))

    def flush(self) -> None:
        self._release(len(self._held))

    def _release(self, count: int) -> None:
        data, self._held = self._held[:count], self._held[count:]
        # After a gap in the stream, the first marker may be among what was lost.
        if (self.began or self.truncated) and self.status is None:
            self.inner.add(data)
