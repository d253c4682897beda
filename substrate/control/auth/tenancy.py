"""What a caller may ask for. No I/O. docs/reference/tenants.md gives the reasons."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from substrate.errors import InvalidArgument, PermissionDenied
from substrate.images.registry import parse_reference
from substrate.images.saved import is_archive
from substrate.model.image_names import is_internal
from substrate.proto.control_pb2 import ActorSpec

WHOLE_CLUSTER = "*"
PUBLIC_IMAGES = "docker.io/library/*"
MAX_IMAGE_PATTERNS = 64


@dataclass(frozen=True, eq=False)
class Caller:
    name: str
    atespace: str = WHOLE_CLUSTER
    images: tuple[str, ...] = ()
    built_in: bool = False
    expires_at: float | None = None
    digest: bytes = b""  # Its token's hash, unless it is built in.

    def __str__(self) -> str:
        return self.name if self.built_in else f"{self.atespace}/{self.name}"

    @property
    def is_limited(self) -> bool:
        return self.atespace != WHOLE_CLUSTER

    def require_atespace(self, atespace: str) -> None:
        if self.is_limited and atespace != self.atespace:
            wanted = "the whole cluster" if atespace == WHOLE_CLUSTER else f'"{atespace[:80]}"'
            raise PermissionDenied(f'the token is limited to the atespace "{self.atespace}", not {wanted}')

    def require_image(self, reference: str) -> None:
        """Refuse an image that the token may not pull, since a pull uses the server's files and logins."""
        if not self.is_limited or not reference or is_internal(reference):
            return
        if is_archive(reference):
            raise PermissionDenied("a limited token cannot name a file on the server as its image")
        repository = parse_reference(reference.strip()).repository
        if not any(_covers(pattern, repository) for pattern in (PUBLIC_IMAGES, *self.images)):
            raise PermissionDenied(
                f"the token may not pull {repository}: that needs one made with `--image {repository}`"
            )

    def require_python_actors(self) -> None:
        if self.is_limited:
            raise PermissionDenied("Python actors run without gVisor, so a limited token cannot use them")

    def vet(self, spec: ActorSpec, own_image: str = "") -> None:
        """Check a spec as it was sent. `own_image` is the digest that the actor already has."""
        # Workers run that image's Python outside any sandbox, so only the server chooses it.
        spec.ClearField("runtime_digest")
        if not spec.image_digest:
            self.require_image(spec.image)
        elif self.is_limited and spec.image_digest != own_image:
            raise PermissionDenied("a limited token names an image by reference, not by image_digest")


def image_patterns(written: Sequence[str]) -> tuple[str, ...]:
    """Normalize a token's repositories, each to `HOST/NAME` or to a prefix that ends in `/*`."""
    if len(written) > MAX_IMAGE_PATTERNS:
        raise InvalidArgument(f"a token names at most {MAX_IMAGE_PATTERNS} repositories")
    return tuple(sorted({_pattern(text.strip()) for text in written}))


def _pattern(text: str) -> str:
    is_prefix = text.endswith("/*")
    sample = text[:-1] + "x/x" if is_prefix else text
    try:
        if not set(sample.rpartition("/")[2]) & set(":@"):
            repository = parse_reference(sample).repository
            return repository.removesuffix("x/x") + "*" if is_prefix else repository
    except InvalidArgument:
        pass
    raise InvalidArgument(
        f"{text[:100]!r} is not a repository: write HOST/NAME or HOST/PREFIX/*, with no tag"
    )


def _covers(pattern: str, repository: str) -> bool:
    return repository.startswith(pattern[:-1]) if pattern.endswith("*") else repository == pattern
