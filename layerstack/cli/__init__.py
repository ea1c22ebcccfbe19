"""`python -m layerstack`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from layerstack.cli import inspect, ops, tour


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m layerstack", description="With no command, run a short checked tour."
    )
    parser.set_defaults(run=tour.run)
    commands = parser.add_subparsers(title="commands")
    for command in (inspect, ops):
        command.add_to(commands)
    options = parser.parse_args(argv)
    try:
        status: int = options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return status
