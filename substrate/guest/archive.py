"""A program of its own, run in the sandbox: `pack PATH` to stdout, or `unpack FOLDER` from stdin."""

import os
import sys
import tarfile

MISSING = 2


def pack(path: str) -> None:
    os.stat(path)
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|", bufsize=1 << 16) as archive:
        archive.add(os.path.realpath(path), arcname=os.path.basename(os.path.abspath(path)) or ".")


def unpack(folder: str) -> None:
    os.makedirs(folder, exist_ok=True)
    with tarfile.open(fileobj=sys.stdin.buffer, mode="r|", bufsize=1 << 16) as archive:
        archive.extractall(folder, filter=_as_ours)


def _as_ours(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo:
    parent = tarfile.tar_filter(member.replace(name=os.path.dirname(member.name.rstrip("/"))), folder)
    earlier = os.path.join(folder, parent.name, os.path.basename(member.name))
    if os.path.islink(earlier) and not member.isdir():  # It is replaced, wherever it leads.
        os.unlink(earlier)
    checked = tarfile.tar_filter(member, folder)
    return checked.replace(mode=member.mode & 0o777, uid=os.getuid(), gid=os.getgid(), uname="", gname="")


if __name__ == "__main__":
    try:
        {"pack": pack, "unpack": unpack}[sys.argv[1]](sys.argv[2])
    except (OSError, tarfile.TarError) as error:
        print(error, file=sys.stderr)
        sys.exit(MISSING if isinstance(error, FileNotFoundError) else 1)
