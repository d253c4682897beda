"""E2B's official packages, pointed at a test cluster."""

import os
import shlex
import subprocess
import sys

from substrate.provision.cache import build_once, cache_dir
from substrate.provision.programs import conda_program

OLDEST_PYTHON, NPM = "2.31.0", "2.52.0"


def variables(cluster, atespace="default", token=None):
    """What `ax e2b env` prints."""
    printed = cluster.ax("e2b", "env", "-a", atespace, env={"AX_TOKEN": token} if token else None).stdout
    return dict(shlex.split(line)[1].split("=", 1) for line in printed.splitlines())


def oldest_python_package():
    """A folder for PYTHONPATH."""
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable]
    return build_once(
        cache_dir() / "programs" / f"e2b-{OLDEST_PYTHON}-{sys.implementation.cache_tag}",
        lambda draft: subprocess.run([*install, "--target", draft, f"e2b=={OLDEST_PYTHON}"], check=True),
    )


def npm_package():
    """Node, and a folder whose node_modules has the package."""
    node = conda_program("nodejs", "node")
    install = [
        "npm",
        "install",
        "--silent",
        "--no-audit",
        "--no-fund",
        "--no-update-notifier",
        "--ignore-scripts",
    ]
    env = os.environ | {"PATH": f"{node.parent}:{os.environ['PATH']}"}
    return node, build_once(
        cache_dir() / "programs" / f"e2b-npm-{NPM}",
        lambda draft: subprocess.run([*install, "--prefix", draft, f"e2b@{NPM}"], env=env, check=True),
    )
