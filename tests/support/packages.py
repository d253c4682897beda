"""Packages that tests use without the dependencies that would swell the project's own install."""

import subprocess
import sys

from substrate.provision.cache import build_once, cache_dir


def installed(requirement):
    """A folder for `sys.path` with that one package in it."""

    def install(folder):
        options = ["--quiet", "--no-deps", "--python", sys.executable, "--target", folder]
        subprocess.run([sys.executable, "-m", "uv", "pip", "install", *options, requirement], check=True)

    return build_once(cache_dir() / "test-packages" / sys.implementation.cache_tag / requirement, install)
