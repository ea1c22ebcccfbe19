"""What layerstack adds to a `.pt2` file. The format is described in docs/inspect.md."""

from __future__ import annotations

import json
from typing import NamedTuple

from layerstack.inspecting.archive import Archive, printable
from layerstack.inspecting.tree_specs import Form

# Raise it when a reader of the last version would misread a file, and keep reading the old ones.
FORMAT_VERSION = 1
ENTRY, TABLE = "extra/layerstack.json", "extra/layerstack.tsv"
# How the message of a check on a value starts.
FAILED_CHECK = "The program was exported for"


class Metadata(NamedTuple):
    inputs: dict[str, Form]
    output: Form
    # The paths of the inputs that the program writes.
    written: list[str]
    format_version: int = FORMAT_VERSION
    # Whether the function gives other results when its inputs are laid out otherwise.
    needs_contiguous: bool = False

    def to_json(self) -> str:
        return json.dumps(dict(zip(self._fields, self, strict=True)))


def read(archive: Archive) -> Metadata | None:
    if ENTRY not in archive.entries:
        return None
    saved = archive.json(ENTRY)
    version = saved["format_version"]
    if version not in range(1, FORMAT_VERSION + 1):
        raise archive.refusal(
            f"has metadata of format {printable(version)[:20]}, and this layerstack reads up to "
            f"{FORMAT_VERSION}: upgrade it"
        )
    parts = dict(saved["inputs"]), saved["output"], list(saved["written"])
    return Metadata(*parts, version, bool(saved.get("needs_contiguous")))


def least_sizes(archive: Archive) -> dict[str, int]:
    """Read the least value of each symbol from the table. Torch's graph ignores one below 3."""
    rows = (line.split("\t") for line in archive.text(TABLE).split("\n"))
    return {row[1]: int(row[2]) for row in rows if row[0] == "size"}
