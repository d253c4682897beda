"""The program. Its arguments are an action's name, and that action's keywords as JSON."""

from __future__ import annotations

import json
import os
import sys
import tarfile
from collections.abc import Callable
from contextlib import suppress

from .. import accounts
from ..flow import Reset
from . import StepError, placing, sources

TRUSTED = "/.ax/runtime/usr/ssl/cacert.pem"
SILENCE_SECONDS = 60


class _NotOfTheImage:
    def matches(self, path: str) -> bool:
        return path.partition("/")[0] in (".ax", "dev", "proc", "sys")

    def may_match_under(self, dir_path: str) -> bool:
        return False


def make_folders(folders: list[tuple[str, str]]) -> None:
    for path, user in folders:
        if not os.path.isdir(path):  # Its user need not exist otherwise.
            placing.make_folder(path, _owner(user))


def place(destination: str, owner: str, mode: str, unpack: bool) -> None:
    # For COPY, a bare number is the group's too.
    ids = _owner(f"{owner}:{owner}" if owner.isdecimal() else owner)
    placing.Placer(destination, ids, mode, unpack).place(sys.stdin.buffer)


def pack(patterns: list[str], parents: bool, links: bool) -> None:
    entries = sources.select("/", patterns, _NotOfTheImage(), parents=parents)
    sys.stdout.buffer.writelines(sources.pack(sources.with_owners(entries, links=links)))


def pack_cache(target: str) -> None:
    placing.make_folder(target)  # The step may have removed it.
    pack([target], parents=False, links=True)


def mount(target: str, owner: str, mode: str, is_folder: bool) -> None:
    """Replace what is at `target` with the input. Prints its real path, and the folders made for it."""
    target = os.path.realpath(target)
    made = placing.make_folder(os.path.dirname(target))
    placing.clear(target)
    if is_folder:
        placing.make_folder(target)
    placing.Placer(target, None, "", False).place(sys.stdin.buffer)
    if ids := _owner(owner):
        os.chown(target, *ids)
    if mode:
        os.chmod(target, int(mode, 8))
    print(json.dumps({"target": target, "made": made}))


def unmount(target: str, made: list[str]) -> None:
    placing.clear(target)
    for folder in reversed(made):
        with suppress(OSError):  # The step put files of its own there.
            os.rmdir(folder)


def download(url: str) -> None:
    import base64
    import http.client
    import ssl
    import urllib.parse
    import urllib.request

    parts = urllib.parse.urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(parts._replace(netloc=host).geturl(), headers={"User-Agent": "ax-build"})
    if login:
        credential = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
        request.add_unredirected_header("Authorization", f"Basic {credential}")
    trust = ssl.create_default_context(cafile=os.environ.get("SSL_CERT_FILE", TRUSTED))
    try:
        with urllib.request.urlopen(request, timeout=SILENCE_SECONDS, context=trust) as reply:
            while piece := reply.read(sources.PIECE):
                sys.stdout.buffer.write(piece)
            if reply.length:
                raise http.client.IncompleteRead(b"", reply.length)
    except (OSError, http.client.HTTPException) as error:
        raise StepError(f"cannot download {parts.path or '/'} from {host}: {error}") from None


def _owner(user: str) -> placing.Owner | None:
    if not user:
        return None
    account = accounts.find(user)
    return account.uid, account.gid


def main() -> None:
    actions: list[Callable[..., None]] = [make_folders, place, pack, pack_cache, mount, unmount, download]
    os.umask(0o022)
    try:
        {action.__name__: action for action in actions}[sys.argv[1]](**json.loads(sys.argv[2]))
    except (StepError, Reset, OSError, tarfile.TarError) as error:
        sys.exit(str(error))
