"""Builds the code interpreter's image, and makes the golden template that the SDK asks for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ax_api.e2b.interpreter.sandbox.address import PORT
from substrate import Client, InvalidArgument, NotFound
from substrate.model.egress_rules import endpoint
from substrate.model.urls import Url

NAME = "code-interpreter-v1"
PACKAGES = ("aiohttp>=3.9,<4", "ipykernel>=7,<8", "bash-kernel", "e2b-charts>=1,<2", "matplotlib", "pandas")
DEFAULT_EGRESS = ("*:443",)  # For the build alone. pip's default index keeps its files on another host.
START_SECONDS = 300


def install(
    client: Client,
    packages: Sequence[str] = (),
    index_url: str = "",
    egress: Sequence[str] = (),
    on_output: Callable[[bytes], object] | None = None,
) -> None:
    """Make the template, in place of any earlier one, with `packages` beside its own."""
    arguments = {"PACKAGES": " ".join([*PACKAGES, *map(_requirement, packages)])}
    if index_url:
        index = Url.parse(index_url)
        arguments |= {"PIP_INDEX_URL": index_url, "PIP_TRUSTED_HOST": "" if index.tls else index.authority}
    rules = [*([endpoint(index.host, index.port)] if index_url else DEFAULT_EGRESS), *egress]
    image = client.build(
        Path(__file__).parent, "code-interpreter", args=arguments, egress=rules, on_output=on_output
    )
    with suppress(NotFound):
        client.delete_template(NAME)
    start = "import sys; sys.path.append('/opt/ax'); from interpreter.server import main; main()"
    command = ["python3", "-P", "-c", start, str(PORT)]
    client.create_template(
        NAME, golden=True, image=image, user="user", command=command, port=PORT, start_timeout=START_SECONDS
    )


def _requirement(text: str) -> str:
    """Without spaces, at which the build's shell would split it."""
    if not text.strip()[:1].isalnum():
        raise InvalidArgument(f"{text[:80]!r} is not a package: write a name, such as scipy or 'scipy>=1.14'")
    return "".join(text.split())
