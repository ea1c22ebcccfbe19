"""The contents of a file as lines of text."""

from __future__ import annotations

import ntpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from layerstack.core.spelling import spell_bytes
from layerstack.inspecting.contents import Contents, Operation, Port, Weight
from layerstack.inspecting.sizes import spell_shape

MAX_PADDING = 60


def lines(found: Contents) -> Iterator[str]:
    facts = ["an AOTInductor package" if found.native else "an exported program"]
    if found.torch_version is not None:
        facts.append(f"torch {found.torch_version}")
    if found.format_version is not None:
        facts.append(f"layerstack format {found.format_version}")
    yield f"{ntpath.basename(found.path)}: {', '.join(facts)}"
    if len(found.models) > 1:
        yield f"Showing {found.model}, of the models {', '.join(found.models)}"
    total = spell_bytes(sum(weight.nbytes for weight in found.weights))
    yield from _section("Inputs", _table(map(_port, found.inputs)))
    yield from _section("Outputs", _table(map(_port, found.outputs)))
    yield from _section(f"Weights ({total})", _table(map(_weight, found.weights)))
    yield from _section(f"Ops ({len(found.ops)})", _by_module(found.ops))
    yield from _section("Guards", (guard.text for guard in found.guards))


def _section(title: str, body: Iterable[str]) -> Iterator[str]:
    yield from ("", title)
    yield from (f"  {line}" for line in list(body) or ["none"])


def _table(rows: Iterable[Sequence[str]]) -> Iterator[str]:
    table = list(rows)
    widths = [min(MAX_PADDING, max(map(len, column))) for column in zip(*table, strict=True)]
    for row in table:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def _port(port: Port) -> list[str]:
    index = "-" if port.index is None else str(port.index)
    if port.dtype == "unknown":
        return [index, port.name, "", "", ""]
    if port.index is None:
        return [index, port.name, port.dtype, "" if port.value is None else f"= {port.value!r}", ""]
    return [index, port.name, port.dtype, spell_shape(port.shape), port.device]


def _weight(weight: Weight) -> list[str]:
    note, how = weight.kind, weight.quantization
    if how is not None:
        note += f", quantized: scale {how.scale}, zero point {how.zero_point}"
        note += "" if how.axis is None else f", axis {how.axis}"
    return [weight.name, weight.dtype, spell_shape(weight.shape), spell_bytes(weight.nbytes), note]


def _by_module(ops: Iterable[Operation]) -> Iterator[str]:
    modules: defaultdict[str, defaultdict[str, Counter[str]]]
    modules = defaultdict(lambda: defaultdict(Counter))
    for op in ops:
        place = f"{ntpath.basename(op.file)}:{op.line}  {op.source or ''}" if op.file else "no line"
        modules[op.module][place][op.name.removeprefix("aten.").removesuffix(".default")] += 1
    for module, places in modules.items():
        yield module or "(top level)"
        for place, counts in places.items():
            yield f"  {place}".rstrip()
            yield "    " + ", ".join(op if n == 1 else f"{op} x{n}" for op, n in counts.items())
