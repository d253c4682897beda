"""A user who is not root installs the wheel, far from the checkout and with an empty cache."""

import os
import pwd
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from bench.joined.node import copy_runsc
from substrate.provision.cache import remove_tree
from substrate.provision.conda import install

ROOT = Path(__file__).parents[2]
NOBODY = pwd.getpwnam("nobody")


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, arguments)], check=True)


@pytest.fixture
def account():
    folder = Path(tempfile.mkdtemp(prefix="ax-account-", dir="/var/tmp"))
    yield folder
    remove_tree(folder)


@pytest.mark.timeout(600)
def test_the_wheel_sets_up_and_runs_the_main_job_without_root(account):
    # Our own interpreter may lie in a home that others cannot enter.
    install(["python 3.12.*"], account / "python", prefix=account / "python")
    uv("build", "--wheel", "--out-dir", account, ROOT)
    uv("venv", "--python", account / "python/bin/python3", account / "venv")
    uv(
        "pip",
        "install",
        "--python",
        account / "venv/bin/python",
        "--compile-bytecode",
        "--constraints",
        ROOT / "requirements.lock",
        *account.glob("*.whl"),
    )
    for name in ("scheduler", "snapshot"):
        (account / f"{name}.py").write_text("raise SystemExit('this is a file of the user')")
    user = {}
    if os.geteuid() == 0:
        os.chown(account, NOBODY.pw_uid, NOBODY.pw_gid)
        user = {"user": NOBODY.pw_uid, "group": NOBODY.pw_gid, "extra_groups": []}
    network = {
        name: value for name, value in os.environ.items() if "SSL" in name or name.lower().endswith("_proxy")
    }

    build = os.environ["AX_RUNSC"]
    if build != "debian":  # The user may not be able to read it where it is.
        build = str(copy_runsc(account / "gvisor"))

    def run(program, *arguments):
        env = network | {"HOME": str(account), "PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "AX_RUNSC": build}
        done = subprocess.run(
            [account / "venv/bin" / program, *arguments],
            cwd=account,
            env=env,
            capture_output=True,
            text=True,
            **user,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert "default image" in run("ax", "setup")
    assert "ok    checkpoint and restore" in run("ax", "doctor")
    summary = run("ax", "demo", "--actors", "8", "--slots", "4").splitlines()
    assert summary[-1] == "wrong replies: 0"
    assert summary[-2].startswith("bytes stored:")
    script = "import substrate\nwith substrate.local(workers=1) as client:"
    script += " print(client.create().exec(['id', '-u']).stdout, client.spawn(list, args=('ab',)).call.pop())"
    assert run("python", "-c", script) == "b'0\\n' b\n"
    assert list((account / ".cache/ax-substrate/throwaway").iterdir()) == []
    assert [path.name for path in (account / ".cache/ax-substrate/conda").iterdir()] == ["index"]
