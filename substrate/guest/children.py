"""Starting and reaping child processes."""

from __future__ import annotations

import errno
import fcntl
import os
import resource
import signal
import stat
import termios
from _posixsubprocess import fork_exec  # The core of `subprocess`, whose import would add to every snapshot.
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache

from . import accounts, descriptors, lineage, loop
from .paths import SETUID_STUB

TYPE_CHECKING = False  # Importing `typing` would add to every snapshot.
if TYPE_CHECKING:
    from .setuid.shadows import Shadows

_running: dict[int, Child] = {}
_HANDLED = (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1)
# Only runsc 20240729 has the stub. Its `poll` alters the events that were asked for, on which libevent, and
# so tmux, spins for good. This makes libevent use `select`.
_WORKAROUNDS = {"EVENT_NOPOLL": "1"} if os.path.exists(SETUID_STUB) else {}

Stdio = tuple[int, int, int]


class Context:
    """What a process inherits, unless it is told otherwise."""

    def __init__(self, env: dict[str, str], cwd: str, account: accounts.Account) -> None:
        self._given_env, self.cwd, self.account = env, cwd, account
        self.uid, self.gid = account.uid, account.gid
        names = dict.fromkeys(("USER", "LOGNAME"), account.name) if account.name else {}
        self.env = _WORKAROUNDS | {"HOME": account.home} | names | env

    def derive(self, env: dict[str, str], cwd: str) -> Context:
        return Context(self._given_env | env, self.path(cwd), self.account)

    def as_user(self, user: str) -> Context:
        """The same for another user, as the sandbox's accounts are now. Empty changes nothing."""
        return Context(self._given_env, self.cwd, accounts.find(user)) if user else self

    def path(self, path: str) -> str:
        return os.path.join(self.cwd, path) if path else self.cwd

    def make_folder(self, path: str) -> None:
        if not os.path.isdir(path):
            self.make_folder(os.path.dirname(path.rstrip("/")))
            os.mkdir(path)
            self.give(path)

    def give(self, path: str | int) -> None:
        if self.uid or self.gid:
            os.chown(path, self.uid, self.gid)


class Child:
    """A child process in its own session. If it cannot start, it says why and exits as a shell would."""

    def __init__(self, command: list[str], context: Context, stdio: Stdio, *, shell: bool = False) -> None:
        self.code: int | None = None
        self.killed_by = 0  # The signal that ended it, if one did.
        self.changed = loop.Signal()
        self._tag = lineage.new_tag()
        prepare = _take_terminal if os.isatty(stdio[0]) else _prevent_orphaning if shell else None
        shadows = _setuid_shadows() if context.uid else None
        with shadows.starting(command, context.cwd) if shadows else nullcontext():
            self.pid, failure = _start(command, context, stdio, self._tag, prepare)
        self._failure_code = _report(failure, command[0], context.cwd, stdio[2]) if failure else None
        _running[self.pid] = self

    async def wait(self, timeout: float | None = None) -> bool:
        return await self.changed.until(lambda: self.code is not None, timeout)

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def on_exit(self, status: int) -> None:
        code = os.waitstatus_to_exitcode(status)
        self.killed_by = max(0, -code)
        self.code = self._failure_code or (code if code >= 0 else 128 - code)
        self.changed.notify()

    def kill_all(self) -> set[int]:
        """Kill it and all that it started."""
        return lineage.kill(lambda entry: entry.tag == self._tag or self.pid in (entry.pid, entry.session))


@cache
def _setuid_shadows() -> Shadows | None:
    if not os.path.exists(SETUID_STUB):
        return None
    from .setuid.shadows import Shadows

    return Shadows()


def _start(
    command: list[str], context: Context, stdio: Stdio, tag: int, prepare: Callable[[], None] | None
) -> tuple[int, bytes]:
    """Returns the child's id once its program runs, or else with why that could not start.

    For root, with nothing to `prepare`, this is a vfork. A copy of the guest costs more than most commands.
    """
    folders = [""] if "/" in command[0] else context.env.get("PATH", os.defpath).split(":")
    programs = [os.fsencode(os.path.join(folder, command[0])) for folder in folders]
    env = [os.fsencode(f"{name}={value}") for name, value in context.env.items()]
    for descriptor in stdio if context.uid or context.gid else ():  # Or the user could not open /dev/stdout.
        if os.isatty(descriptor) or stat.S_ISFIFO(os.fstat(descriptor).st_mode):
            context.give(descriptor)
    os.setgroups(context.account.groups)  # The child inherits these, and the tag.
    resource.setrlimit(resource.RLIMIT_RSS, (tag, resource.RLIM_INFINITY))
    failures, its_end = os.pipe()
    arguments = (
        *(command, programs, False, (), context.cwd, env),  # Our descriptors all close on exec.
        *(stdio[0], -1, -1, stdio[1], -1, stdio[2], failures, its_end),
        *(True, True, -1),  # Default signals, and a new session.
        *(context.gid or None, None, context.uid or None, -1, prepare, True),
    )
    with open(failures, "rb", buffering=0) as failure:
        try:
            pid = fork_exec(*arguments)  # type: ignore[arg-type]
        finally:
            os.close(its_end)
            resource.setrlimit(resource.RLIMIT_RSS, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        return pid, failure.read()


def _report(failure: bytes, program: str, cwd: str, stderr: int) -> int:
    """Print why a child could not start, from its `CLASS:ERRNO:STEP`. Returns a shell's exit code for it."""
    _, digits, step = failure.split(b":", 2)
    number = int(digits, 16) or errno.EAGAIN  # It has none if `prepare` failed.
    is_missing = number == errno.ENOENT and not step
    reason = "command not found" if is_missing else os.strerror(number)
    with suppress(OSError):  # The name is cut to fit the pipe, which nobody reads until we return.
        subject = cwd if step.endswith(b"chdir") else program
        os.write(stderr, f"{subject[:1000]}: {reason}\n".encode(errors="replace"))
    return 127 if is_missing else 126


def _take_terminal() -> None:
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def _prevent_orphaning() -> None:
    """Keep gVisor from taking the caller's new process group for an orphaned one.

    It hangs up on an orphaned group that has a stopped member each time another member ends, where Linux does
    so only as the group becomes orphaned. A grandchild that joins from another group ends that state, and
    gVisor does not count again when the child between them ends.
    """
    group = os.getpid()
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setpgid(0, 0)
        if grandchild := os.fork():
            os.waitid(os.P_PID, grandchild, os.WEXITED | os.WNOWAIT)  # The guest must be the one to reap it.
        else:
            os.setpgid(0, group)
    finally:
        os._exit(0)


def sessions() -> dict[int, int]:
    """The session of every other process."""
    found = {}
    for name in os.listdir("/proc"):
        if name.isdigit() and name != "1":
            with suppress(OSError):
                found[int(name)] = os.getsid(int(name))
    return found


def is_working(pid: int) -> bool:
    """Whether a process has a thread that wants CPU or disk. The host cannot see that of a starved one."""
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/stat", "rb", buffering=0) as file:
                if file.read(1024).rpartition(b") ")[2].startswith((b"R", b"D")):
                    return True
    return False


async def reap() -> None:
    wakeups, notifier = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(notifier, warn_on_full_buffer=False)
    for number in _HANDLED:  # Handling the rest keeps a careless `pkill` from ending the sandbox.
        signal.signal(number, lambda *_: None)
    while True:
        await descriptors.read(wakeups)
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if child := _running.pop(ended[0], None):
                    child.on_exit(ended[1])
