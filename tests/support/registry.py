"""A real image registry on loopback, and small images to put in it.

with run_registry(tmp_path) as registry:
    reference = registry.push("app:v1", build_image([shell_layer(), layer({"a": b"1"})]))
"""

import functools
import gzip
import io
import tarfile

from bench.registry import MEDIA, PASSWORD, USER, BuiltImage, Registry, build_image, run_registry
from substrate.images import ImageCache

__all__ = ["MEDIA", "PASSWORD", "USER", "BuiltImage", "Registry", "build_image", "run_registry"]


def entry(name, content=b"", **attributes):
    """A tar member, with any attribute of `TarInfo`, such as `type`, `linkname`, `mode` or `uid`."""
    member = tarfile.TarInfo(name)
    member.size, member.mode = len(content), 0o755
    for attribute, value in attributes.items():
        setattr(member, attribute, value)
    return member, content


def tar_of(files, *entries):
    """A tar of `files`, which maps paths to bytes, and then of `entries`."""
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w") as tar:
        for member, content in (*(entry(*item) for item in files.items()), *entries):
            tar.addfile(member, io.BytesIO(content))
    return output.getvalue()


def layer(files, *entries):
    return gzip.compress(tar_of(files, *entries), mtime=0)


@functools.cache
def shell_layer(sh=True):
    """Bash, as /bin/sh too, and a few small programs: an image with no Python that unpacks in a moment."""
    usr = ImageCache().default().rootfs / "usr"
    names = ("bash", "cat", "env", "id", "ls", "mkdir", "sleep", "true")
    libraries = ("ld-linux*", "libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1")
    libraries += ("libreadline.so.8", "libhistory.so.8", "libtinfo*.so.6", "libncurses*.so.6")
    paths = [usr / "bin" / name for name in names] + [
        p for each in libraries for p in usr.glob(f"lib/{each}")
    ]
    links = {"bin": "usr/bin", "lib": "usr/lib", "lib64": "usr/lib"} | ({"usr/bin/sh": "bash"} if sh else {})
    content = tar_of(
        {f"usr/{path.relative_to(usr)}": path.read_bytes() for path in paths},
        *(entry(name, type=tarfile.SYMTYPE, linkname=target) for name, target in links.items()),
    )
    return gzip.compress(content, compresslevel=1, mtime=0)


def multi_arch(*images):
    index = BuiltImage(blobs={digest: blob for image in images for digest, blob in image.blobs.items()})
    media_type = f"{MEDIA}.index.v1+json"
    index.add(
        media_type, {"schemaVersion": 2, "mediaType": media_type, "manifests": [i.descriptor for i in images]}
    )
    return index
