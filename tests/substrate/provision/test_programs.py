import functools
import hashlib
import http.server
import os
import platform
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from substrate.errors import SetupError
from substrate.provision import cache_dir, debian, gvisor
from substrate.provision.cache import build_once
from substrate.provision.programs import conda_program, redis_server, runsc


def fake_runsc(path, version):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho >> {path}.calls; echo 'runsc version {version}'\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    """An empty cache, nothing on PATH, no Debian, and a local server in place of gVisor's releases."""
    monkeypatch.setenv("AX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("AX_RUNSC", raising=False)
    assert debian.codename() is None
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "releases")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        monkeypatch.setattr(gvisor, "RELEASE_URL", f"http://127.0.0.1:{server.server_port}")
        yield tmp_path
        server.shutdown()


def publish(machine):
    binary = fake_runsc(machine / "releases" / platform.machine() / "runsc", "release-20240729.0")
    binary.with_suffix(".sha512").write_text(f"{hashlib.sha512(binary.read_bytes()).hexdigest()}  runsc\n")
    return binary


def test_the_real_programs_are_fetched_once():
    first = runsc(), redis_server()
    assert (runsc(pytest.fail), redis_server(pytest.fail)) == first
    assert first[0].version >= gvisor.OLDEST_VERSION
    with pytest.raises(SetupError, match="no program named nothing"):
        conda_program("redis-server", "nothing")


def test_ax_runsc_wins_and_has_no_fallback(bare_machine, monkeypatch):
    fake_runsc(bare_machine / "bin/runsc", "release-20250106.0")
    chosen = bare_machine / "chosen"
    monkeypatch.setenv("AX_RUNSC", str(chosen))
    with pytest.raises(SetupError, match=r"AX_RUNSC.*chosen: No such file"):
        runsc()
    for version, message in (
        ("0.0~20221219.0", r"20221219\.0, which is too old"),
        ("release-20241202.0", "checkpoints that never restore"),
        ("unknown", "not a release"),
    ):
        fake_runsc(chosen, version)
        with pytest.raises(SetupError, match=message):
            runsc()
    fake_runsc(chosen, "0.0~20240729.0")
    assert (runsc().path, runsc().version) == (chosen, "20240729.0")


def test_a_build_is_examined_once_until_it_changes(bare_machine):
    binary = fake_runsc(bare_machine / "bin/runsc", "release-20250106.0")
    first = runsc()
    assert runsc() == first
    assert binary.with_suffix(".calls").read_text() == "\n"
    fake_runsc(binary, "release-20250106.0-1-gabc")
    assert runsc().build_id != first.build_id


def test_an_old_runsc_on_path_gives_way_to_a_download(bare_machine):
    fake_runsc(bare_machine / "bin/runsc", "0.0~20221219.0")
    published = publish(bare_machine)
    fetched = runsc()
    assert fetched.path.is_relative_to(cache_dir())
    assert fetched.path.read_bytes() == published.read_bytes()
    published.unlink()
    assert runsc() == fetched


def test_a_failed_or_altered_download_is_neither_run_nor_kept(bare_machine):
    with pytest.raises(SetupError, match=r"(?s)404.*AX_RUNSC"):
        runsc()
    altered = fake_runsc(publish(bare_machine), "release-20990101.0")
    with pytest.raises(SetupError, match="checksum"):
        runsc()
    assert not altered.with_suffix(".calls").exists()
    assert list(cache_dir().rglob("runsc")) == []


def test_an_entry_is_built_once_and_never_seen_half_made(tmp_path):
    (tmp_path / ".entry.draft/left by a killed build").mkdir(parents=True)
    builds = []

    def build(draft):
        builds.append(draft)
        time.sleep(0.1)
        (draft / "done").touch()

    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(lambda _: os.listdir(build_once(tmp_path / "entry", build)), range(4)))
    assert (len(builds), seen) == (1, [["done"]] * 4)


def test_an_unusable_cache_names_the_setting(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AX_CACHE", str(tmp_path / "file"))
    with pytest.raises(SetupError, match="AX_CACHE"):
        redis_server()
