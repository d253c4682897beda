"""A repository with nodes, a stand-in for the scheduler's references, and ways to look at directories."""

import hashlib
import itertools
import os
import stat
import subprocess

from snapshot import Collector, Snapshots

KEY = bytes(range(32))
PAGE = 4096


class CountingStore:
    def __init__(self, store):
        self.inner = store
        self.puts = self.gets = 0
        self.before_put = self.before_get = lambda key: None

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def put(self, key, data):
        self.before_put(key)
        self.puts += 1
        self.inner.put(key, data)

    def get(self, key, offset=0, length=None):
        self.before_get(key)
        self.gets += 1
        return self.inner.get(key, offset, length)


class Rig:
    def __init__(self, repository, root):
        self.repository = repository
        self.store = repository.store
        self.collector = Collector(repository)
        self.root = root
        self.pinned = set()
        self._numbers = itertools.count()
        self.node = self.new_node()

    def new_node(self, name=None, cache_bytes=1 << 30, **options):
        folder = self.root / (name or f"node-{next(self._numbers)}")
        return Snapshots(self.repository, folder, cache_bytes, "test", **options)

    async def save(
        self, checkout, ram=None, *, replaces=None, atespace="default", meta=b"", then=None, **options
    ):
        """With `then`, the files are captured, and it is called before they are saved."""
        snapshot = f"snapshot-{next(self._numbers):07}"
        self.pinned.add(snapshot)
        ram_dir = None
        if ram is not None:
            ram_dir = checkout.new_ram_dir()
            for name, data in ram.items():
                (ram_dir / name).write_bytes(data)
        if then:
            assert await checkout.capture_files()
            then()
        self.stats = await checkout.save(snapshot, atespace=atespace, ram_dir=ram_dir, meta=meta, **options)
        checkout.finish_save(True)
        if replaces:
            await self.release(replaces)
        return snapshot

    async def stored(self, ram=None, files=None, **options):
        """A snapshot of a new actor, which is left in the first node's cache."""
        checkout = await self.node.fresh(["/w"] if files is not None else [])
        for name, data in (files or {}).items():
            (checkout.layers["/w"].upper / name).write_bytes(data)
        snapshot = await self.save(checkout, ram, **options)
        await checkout.close(keep=True)
        return snapshot

    async def cold(self, snapshot, shared=False):
        return await self.new_node().checkout(snapshot, shared=shared)

    async def release(self, *snapshots):
        self.pinned -= set(snapshots)
        await self.repository.forget(snapshots)

    async def collect(self, thorough=False, collector=None, **options):
        async def referenced(snapshots):
            return self.pinned & set(snapshots)

        return await (collector or self.collector).collect(referenced, thorough=thorough, **options)

    def packs(self):
        return {found.key: found.size for found in self.store.list("packs")}


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def picture(root):
    """Everything about a tree that a snapshot must keep."""
    seen, inodes = {}, {}
    for path in [root, *sorted(root.rglob("*"))]:
        name, status = str(path.relative_to(root)), path.lstat()
        if stat.S_ISCHR(status.st_mode):
            seen[name] = ("device", status.st_rdev)
            continue
        content = None
        if stat.S_ISREG(status.st_mode):
            content = hashlib.sha256(path.read_bytes()).hexdigest()
        elif stat.S_ISLNK(status.st_mode):
            content = os.readlink(path)
        xattrs = {x: os.getxattr(path, x) for x in os.listxattr(path, follow_symlinks=False)}
        xattrs.pop("user.overlay.origin", None)
        first_name = inodes.setdefault(status.st_ino, name)
        seen[name] = (
            status.st_mode,
            status.st_uid,
            status.st_gid,
            status.st_mtime_ns,
            content,
            xattrs,
            first_name,
        )
    return seen


def in_overlay(layer, base, script):
    """Run a shell script in a real overlay of a layer, mounted in namespaces of its own."""
    target = base.with_name("merged")
    target.mkdir(exist_ok=True)
    layer.work.mkdir(exist_ok=True)
    lowers = ":".join(map(str, [*layer.lowers, base]))
    options = f"userxattr,volatile,lowerdir={lowers},upperdir={layer.upper},workdir={layer.work}"
    mount = 'mount -t overlay overlay -o "$1" "$2"; cd "$2"; '
    command = ["unshare", "-Urm", "sh", "-ec", mount + script, "sh", options, target]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
