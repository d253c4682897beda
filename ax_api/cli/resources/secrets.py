"""`ax create secret`. No message quotes a value."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from ax_api.cli.resources.kinds import SECRET
from ax_api.cli.session import Session, pass_session
from ax_api.resources.manifests.secrets import MAX_SECRET_BYTES, check_key
from substrate.errors import AlreadyExists, InvalidArgument
from substrate.model.names import check_name
from substrate.proto import control_pb2 as pb

Pair = tuple[str, bytes]


@click.group()
def create() -> None:
    """Create or rotate a secret. Everything else is made with `ax apply`.

    \b
    Examples:
      ax create secret github --from-file token=token.txt
    """


@create.command()
@click.argument("words", nargs=-1, required=True, metavar="NAME")
@click.option("--from-literal", "literals", multiple=True, metavar="KEY=VALUE", help="A key and its value.")
@click.option(
    "--from-file",
    "files",
    multiple=True,
    metavar="[KEY=]PATH",
    help="A file's exact bytes, or those of each file in a folder. KEY=- reads stdin.",
)
@click.option(
    "--from-env-file", "env_files", multiple=True, metavar="PATH", help="The KEY=VALUE lines of a .env file."
)
@click.option("--replace", is_flag=True, help="If the secret exists, replace all of its keys.")
@pass_session
def secret(
    session: Session,
    words: Sequence[str],
    literals: Sequence[str],
    files: Sequence[str],
    env_files: Sequence[str],
    replace: bool,
) -> None:
    """Store a secret. Its values cannot be read back.

    \b
    Examples:
      ax create secret gemini-api-secret --from-literal GEMINI_API_KEY="$KEY"
      ax create secret app --from-env-file .env
      ax create secret github --from-file token=new-token.txt --replace
    """
    if list(words[:-1]) not in ([], ["generic"]):  # kubectl's word for this type of secret.
        raise click.UsageError("give one name, and each value with a --from- option")
    data = gather(literals, files, env_files)
    new = pb.Secret(atespace=session.atespace, name=check_name(words[-1]), data=data)
    stored = SECRET.find(session, new.atespace, new.name)
    if stored and not replace:
        raise AlreadyExists(f'secret "{new.name}" already exists; add --replace to rotate it')
    click.echo(f"{SECRET.ref(new.name)} {put_secret(session, new, stored)}")


def put_secret(session: Session, new: pb.Secret, stored: pb.SecretInfo | None) -> str:
    """Store a secret, and return what changed. Only the server can compare the values."""
    request = pb.Secret(atespace=new.atespace, name=new.name, data=new.data, replace=stored is not None)
    reply = session.control.PutSecret(request)
    return "created" if stored is None else "unchanged" if reply == stored else "configured"


def gather(literals: Sequence[str], files: Sequence[str], env_files: Sequence[str]) -> dict[str, bytes]:
    pairs = [_literal(literal) for literal in literals]
    pairs += [pair for source in files for pair in _files(source)]
    pairs += [pair for path in env_files for pair in _env_file(path).items()]
    data: dict[str, bytes] = {}
    for key, value in pairs:
        if check_key(key) in data:
            raise InvalidArgument(f"key {key!r} is given twice")
        data[key] = value
    if not data:
        raise click.UsageError("give at least one key with --from-literal, --from-file or --from-env-file")
    if sum(map(len, data.values())) > MAX_SECRET_BYTES:
        raise InvalidArgument("the secret is too large: the limit is 1 MiB")
    return data


def _literal(literal: str) -> Pair:
    key, equals, value = literal.partition("=")
    if not equals:
        raise click.UsageError("--from-literal takes KEY=VALUE")
    return key, os.fsencode(value)


def _files(source: str) -> Iterator[Pair]:
    key, equals, path = source.partition("=")
    if equals:
        yield key, _read(path)
    elif source == "-":
        raise click.UsageError("name the key for stdin: --from-file KEY=-")
    elif os.path.isdir(source):
        yield from (
            (file.name, _read(str(file))) for file in sorted(Path(source).iterdir()) if file.is_file()
        )
    else:
        yield Path(source).name, _read(source)


def _read(path: str) -> bytes:
    with click.open_file(path, "rb") as file:
        data: bytes = file.read(MAX_SECRET_BYTES + 1)
    if len(data) > MAX_SECRET_BYTES:
        raise InvalidArgument(f"{path} is too large for a secret: the limit is 1 MiB")
    return data


def _env_file(path: str) -> dict[str, bytes]:
    from dotenv.parser import parse_stream  # Late, to start quickly.

    try:
        text = _read(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidArgument(f"{path} is not UTF-8 text") from None
    data = {}
    for binding in parse_stream(io.StringIO(text, newline=None)):
        if binding.key and binding.value is not None:
            data[binding.key] = binding.value.encode()
        elif binding.key or binding.error:
            source, line = binding.original  # It starts with the blank lines before it.
            line += source.removesuffix(source.lstrip()).count("\n")
            raise InvalidArgument(f"{path}:{line}: write KEY=VALUE, with any quotes closed")
    return data
