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
