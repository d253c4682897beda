"""Picks skills from a tree of SKILL.md folders."""

from __future__ import annotations

import re
import shutil
from pathlib import Path


def matches(query: str, folder_name: str, text: str) -> bool:
    """Every term of one `OR` alternative must be in the front matter. `tags:go` looks in that field only."""
    header = re.match(r"\s*---[ \t]*\n(.*?)^---", text, re.DOTALL | re.MULTILINE)
    front = f"name: {folder_name}\n{header[1] if header else ''}"
    alternatives = ([term for term in each.split() if term != "AND"] for each in re.split(r"\sOR\s", query))
    return any(all(_has(front, term) for term in terms) for terms in alternatives)


def _has(front: str, term: str) -> bool:
    field, _, word = term.rpartition(":")
    if field:
        key = re.escape(field.rpartition(".")[2])
        values = re.finditer(rf"^( *){key}:(.*(?:\n\1[ -].*)*)", front, re.MULTILINE)
        front = "\n".join(value[2] for value in values)
    return bool(re.search(rf"(?<!\w){re.escape(word.strip(chr(34)))}(?!\w)", front, re.IGNORECASE))


def install(source: Path, query: str, target: Path) -> list[str]:
    """Copies the matching skills into `target`, and returns their names."""
    names = []
    for manifest in sorted(source.rglob("SKILL.md")):
        name = manifest.parent.name
        if manifest.is_file() and matches(query, name, manifest.read_text("utf-8-sig", errors="replace")):
            shutil.rmtree(target / name, ignore_errors=True)
            shutil.copytree(
                manifest.parent, target / name, symlinks=True, ignore=shutil.ignore_patterns(".git")
            )
            names.append(name)
    return names
