"""Other builds of gVisor, made by wrapping the real one in a script that claims to be release 20260706."""

import shlex

import pytest

import substrate
from substrate.images import ImageCache
from substrate.provision import runsc_cache
from substrate.provision.programs import redis_server, runsc
from substrate.worker.sandbox.gvisor.adoption import adopt_runsc
from substrate.worker.sandbox.gvisor.runsc import flags_for
from tests.support.cluster import Cluster
from tests.support.runsc import use_cache_without_runsc

WRAPPER = """#!/bin/sh
[ "$1" = --version ] && exec echo runsc version release-20260706.0
echo "$@" >> {calls}
for word; do
  shift
  case $word in
    *spec-validation* | --allow-suid) ;;
    {refused}) echo "no $word today" >&2; exit 3 ;;
    *) set -- "$@" "$word" ;;
  esac
done
exec {real} "$@"
"""


@pytest.fixture
def wrap(tmp_path, monkeypatch):
    real = runsc()
    ImageCache().default(), redis_server()
    use_cache_without_runsc(tmp_path / "cache", monkeypatch)

    def write(refused="nothing"):
        command = shlex.join([str(real.path), *flags_for(real.version)])
        calls = shlex.quote(str(tmp_path / "calls"))
        (wrapper := tmp_path / "runsc").write_text(WRAPPER.format(calls=calls, refused=refused, real=command))
        wrapper.chmod(0o755)
        return wrapper

    return write


def test_a_build_that_cannot_restore_is_refused_with_the_cause(wrap, monkeypatch):
    monkeypatch.setenv("AX_RUNSC", str(wrap(refused="restore")))
    with pytest.raises(
        substrate.SetupError, match=r"AX_RUNSC: runsc 20260706.* self-test: runsc restore failed"
    ):
        adopt_runsc(ImageCache().default())
    assert not runsc_cache.has_passed(runsc())


def test_the_command_line_drives_a_release_only_if_state_survives(wrap, tmp_path, monkeypatch):
    command_line_drops_connections = runsc().version >= "20260714"
    monkeypatch.setenv("AX_RUNSC", str(wrap()))
    if command_line_drops_connections:
        with pytest.raises(substrate.SetupError, match=r"after a restore, .*a held connection broke"):
            adopt_runsc(ImageCache().default())
        return
    adopt_runsc(ImageCache().default())
    (calls := tmp_path / "calls").unlink()
    adopt_runsc(ImageCache().default())
    assert not calls.exists()
    with (
        Cluster(tmp_path / "home", workers=1) as cluster,
        cluster.connect() as client,
        client.create() as box,
    ):
        box.shell().run("kept=yes; mkfifo doomed; exec 7<> doomed; rm doomed")
        box.checkpoint()  # runsc's first try fails over the deleted FIFO.
        box.shell().run("exec 7<&-")
        box.suspend()
        assert box.shell().run("echo $kept").stdout == b"yes\n"
    assert {"start", "pause", "checkpoint", "resume", "restore"} <= set(calls.read_text().split())
