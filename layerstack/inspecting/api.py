"""`inspect`."""

from __future__ import annotations

import dataclasses
import json
import os
from dataclasses import dataclass

from torch import Tensor

from layerstack.inspecting import metadata, report, sizes
from layerstack.inspecting.archive import Archive, printable
from layerstack.inspecting.compiled import CompiledSource
from layerstack.inspecting.contents import Contents, Port
from layerstack.inspecting.graphs import SavedGraph
from layerstack.inspecting.metadata import Metadata
from layerstack.inspecting.quantized import quantizations
from layerstack.inspecting.weights import Stored, stored_weights, values_of


@dataclass(frozen=True, repr=False)
class Inspection(Contents):
    """What a `.pt2` file holds. It prints as a report."""

    def values(self, name: str) -> Tensor:
        """Read one weight from the file, onto the CPU."""
        with Archive(self.path) as archive:
            stored = _weights(archive, self.model).get(name)
            if stored is None:
                raise archive.refusal(f'has no weight named "{printable(name)}"')
            return values_of(archive, stored)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2)

    def __repr__(self) -> str:
        return "\n".join(map(printable, report.lines(self)))


def inspect(path: str | os.PathLike[str], *, model: str | None = None) -> Inspection:
    """Describe any `.pt2` file, running none of its code and unpickling nothing.

    Of a file with several programs, `model` names the one to describe.
    """
    with Archive(path) as archive:
        models = _models(archive)
        if model is None and models:
            model = "model" if "model" in models else models[0]
        if model not in models or model is None:
            wanted = "" if model is None else f' named "{printable(model)}"'
            raise archive.refusal(f"holds no program{wanted}")
        return read_inspection(archive, model, metadata.read(archive))


def _models(archive: Archive) -> list[str]:
    return list(dict.fromkeys([*archive.graph_models(), *archive.compiled_models()]))


def _graph(archive: Archive, model: str) -> SavedGraph:
    return SavedGraph(archive.json(f"models/{model}.json"))


def _weights(archive: Archive, model: str) -> dict[str, Stored]:
    if model in archive.graph_models():
        return stored_weights(archive, model)
    return CompiledSource(archive, model).weights()


def read_interface(archive: Archive, saved: Metadata) -> tuple[list[Port], sizes.Ranges]:
    """Return the tensor inputs of one of our files, and the ranges of their sizes."""
    graph = _graph(archive, "model")
    least = metadata.least_sizes(archive)
    ranges = {symbol: (least[symbol], high) for symbol, (_, high) in graph.ranges().items()}
    return [port for port in graph.inputs(saved.inputs) if port.index is not None], ranges


def read_inspection(archive: Archive, model: str, saved: Metadata | None) -> Inspection:
    graph = _graph(archive, model) if model in archive.graph_models() else None
    source = graph or CompiledSource(archive, model)
    if isinstance(source, SavedGraph):
        given, result = (saved.inputs, saved.output) if saved else source.trees()
        inputs, outputs = source.inputs(given), source.outputs(result)
    else:
        inputs, outputs = source.inputs(), source.outputs()
    weights = {name: stored.weight for name, stored in _weights(archive, model).items()}
    how = quantizations(graph, weights)
    ranges = dict(graph.ranges()) if graph else {}
    if saved and metadata.TABLE in archive.entries:
        for symbol, least in metadata.least_sizes(archive).items():
            ranges[symbol] = max(least, ranges[symbol][0] or 0), ranges[symbol][1]
    return Inspection(
        path=archive.path,
        model=model,
        models=tuple(_models(archive)),
        native=model in archive.compiled_models(),
        torch_version=graph.torch_version if graph else None,
        format_version=saved.format_version if saved else None,
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        ranges=ranges,
        weights=tuple(dataclasses.replace(w, quantization=how.get(n)) for n, w in weights.items()),
        ops=tuple(source.operations()),
        guards=tuple(source.guards()),
    )
