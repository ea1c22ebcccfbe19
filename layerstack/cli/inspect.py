"""`inspect`: what a `.pt2` file holds."""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

import torch
from torch import Tensor

from layerstack.errors import ArgumentError
from layerstack.inspecting.api import Inspection, inspect
from layerstack.inspecting.archive import printable


def add_to(commands: Any) -> None:
    parser = commands.add_parser("inspect", help="describe a .pt2 file without running it")
    parser.add_argument("file")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--weight", metavar="NAME", help="print this weight's values and scales")
    parser.add_argument("--model", metavar="NAME", help="which program, if the file has several")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    try:
        found = inspect(options.file, model=options.model)
        if options.weight is not None:
            text = _spell_values(_values(found, options.weight), options.json)
        else:
            text = found.to_json() if options.json else str(found)
    except ArgumentError as error:
        print(error.what, file=sys.stderr)
        return 1
    except OSError as error:
        print(f"{printable(options.file)} cannot be read: {error.strerror}.", file=sys.stderr)
        return 1
    encoding = sys.stdout.encoding or "ascii"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _values(found: Inspection, name: str) -> dict[str, Any]:
    values: dict[str, Any] = {"values": found.values(name)}
    how = next(weight for weight in found.weights if weight.name == name).quantization
    if how is not None:
        for role, part in (("scale", how.scale), ("zero_point", how.zero_point)):
            values[role] = found.values(part) if isinstance(part, str) else part
        values["axis"] = how.axis
    return values


def _spell_values(values: dict[str, Any], as_json: bool) -> str:
    if as_json:
        return json.dumps(values, default=_listed)
    return "\n".join(f"{role}: {value}" for role, value in values.items())


def _listed(tensor: Tensor) -> Any:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).tolist()
