import os
import subprocess
import sys

ON_A_SMALL_DISK = """
import contextlib, os, pathlib, sys, time, redis
from substrate.cluster.redis_watcher import private_redis
from tests.support.programs import eventually

disk, reports = pathlib.Path(sys.argv[1]), []
with private_redis(disk / "redis", reports.append) as server:
    client, first = redis.Redis.from_url(server.url), server.pid
    client.set("key", "kept")
    with contextlib.suppress(OSError):
        (disk / "filler").write_bytes(bytes(16 << 20))
    with contextlib.suppress(redis.RedisError):
        client.set("large", bytes(1 << 16))
    eventually(lambda: reports)
    time.sleep(0.5)
    assert server.pid == first and not server.running
    (disk / "filler").unlink()

    def is_back():
        with contextlib.suppress(redis.RedisError):
            return client.set("other", "1") and client.get("key") == b"kept"

    eventually(is_back)
print(*reports, sep="\\n")
"""


def test_redis_waits_for_room_on_a_full_disk_and_says_so_once(tmp_path):
    mounted = 'mount -t tmpfs -o size=8m none "$0" && exec "$@" "$0"'
    command = ["unshare", "-rm", "sh", "-c", mounted, tmp_path, sys.executable, "-c", ON_A_SMALL_DISK]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert done.returncode == 0, done.stderr
    (report,) = done.stdout.splitlines()
    assert str(tmp_path / "redis") in report and "No space left on device" in report
