import subprocess
import sys

import pytest

from substrate.guest.children import is_working
from tests.support.programs import eventually

IN_A_THREAD = "import hashlib, threading, time; threading.Thread(target=lambda: {}).start(); print()"


@pytest.mark.parametrize(
    ("work", "working"), [("hashlib.pbkdf2_hmac('sha1', b'', b'', 10**9)", True), ("time.sleep(60)", False)]
)
def test_a_process_is_working_if_any_of_its_threads_is(work, working):
    command = [sys.executable, "-uc", IN_A_THREAD.format(work)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            eventually(lambda: all(is_working(process.pid) == working for _ in range(200)))
        finally:
            process.kill()
    assert not is_working(process.pid)


def test_a_stopped_job_stays_stopped_and_does_not_end_its_shell(client):
    stop = "sleep 500 & kill -STOP $!; until grep -q '^State:.T' /proc/$!/status; do :; done"
    with client.create() as box:
        shell = box.shell()
        assert shell.run(f"{stop}; /bin/true; ps -o state= $!", timeout=20).stdout == b"T\n"
        box.suspend()
        assert shell.run("/bin/true; ps -o state= $!", timeout=20).stdout == b"T\n"


def test_a_program_that_cannot_start_says_why_and_exits_as_in_a_shell(client):
    with client.create() as box:
        box.write_file("text", "no program")
        for program, code, reason in (
            ("absent", 127, "command not found"),
            ("./text", 126, "Permission denied"),
            ("./" + "x" * 100_000, 126, "File name too long"),
        ):
            done = box.exec([program])
            assert (done.exit_code, done.stderr) == (code, f"{program[:1000]}: {reason}\n".encode())
        # Python ignores SIGPIPE, and its children must not.
        assert box.exec(["bash", "-c", "yes | true; echo ${PIPESTATUS[0]}"]).stdout == b"141\n"
