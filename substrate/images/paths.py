"""Follow a path as a process inside the image would: no link and no `..` leads out of its root."""

from collections.abc import Callable

from substrate.errors import ImageError

MAX_LINKS = 40

Parts = tuple[str, ...]


def resolve(path: str, read_link: Callable[[Parts], str | None]) -> Parts:
    """The link-free form of `path`, which need not exist. `read_link` gives None for all but links."""
    resolved: Parts = ()
    pending = path.split("/")[::-1]
    links = 0
    while pending:
        name = pending.pop()
        if name in ("", "."):
            continue
        if name == "..":
            resolved = resolved[:-1]
        elif (target := read_link((*resolved, name))) is None:
            resolved = (*resolved, name)
        else:
            links += 1
            if links > MAX_LINKS:
                raise ImageError(f"{path!r} in the image passes through a loop of links")
            if target.startswith("/"):
                resolved = ()
            pending += target.split("/")[::-1]
    return resolved
