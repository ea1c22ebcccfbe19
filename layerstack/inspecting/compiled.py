"""Reading a package that has only compiled code, from the C++ source that Inductor puts in it."""

from __future__ import annotations

import re
from collections import defaultdict

from layerstack.inspecting import graphs, sizes, tree_specs
from layerstack.inspecting.archive import Archive
from layerstack.inspecting.contents import Guard, Operation, Port
from layerstack.inspecting.weights import Stored, described

_FIELD = re.compile(r"^ {0,16}constants_info_\[(\d+)\]\.(\w+) = ([^\n]*);$", re.MULTILINE)
_SPEC = re.compile(r'^ {0,16}(in_spec|out_spec)_ = R"\(([^\n]*)\)";$', re.MULTILINE)
_OPS = re.compile(r"Original ATen: \[([\w., ]{0,4000})\]")
_INPUT_CHECK = "static void check_input_"
_FIXED = re.compile(r"if \((\d+) != \w+_size\[(\d{1,2})\]\)")
_BOUND = re.compile(r"if \(\w+_size\[(\d{1,2})\] ([<>]) (\d+)\)")


class CompiledSource:
    def __init__(self, archive: Archive, model: str) -> None:
        self._archive, self._folder = archive, f"data/aotinductor/{model}/"
        entry = self._entry("wrapper.cpp")
        if entry is None:
            raise archive.refusal("holds compiled code with neither its graph nor its source")
        self._text = archive.text(entry)
        self._trees = graphs.trees_of(dict(_SPEC.findall(self._text)), {})
        self._checks = [part.partition("\n}")[0] for part in self._text.split(_INPUT_CHECK)[1:]]

    def _entry(self, ending: str) -> str | None:
        names = (name for name in self._archive.entries if name.startswith(self._folder))
        return next((name for name in names if name.endswith(ending)), None)

    def inputs(self) -> list[Port]:
        """The source does not tell which leaves are constants, so then the flat order is lost."""
        paths = graphs.paths_of(self._trees[0])
        if len(paths) != len(self._checks):
            return [Port(path, None) for path in paths]
        return [_port(path, i, self._checks[i]) for i, path in enumerate(paths)]

    def outputs(self) -> list[Port]:
        paths = graphs.paths_of({tree_specs.OUTPUT: self._trees[1]})
        return [Port(path, i) for i, path in enumerate(paths)]

    def operations(self) -> list[Operation]:
        lists = _OPS.findall(self._text)
        return [Operation(name) for names in lists for name in names.split(", ") if name]

    def guards(self) -> list[Guard]:
        return [
            Guard(f"dim {dim} of tensor input {i} {'>=' if side == '<' else '<='} {bound}")
            for i, check in enumerate(self._checks)
            for dim, side, bound in _BOUND.findall(check)
        ]

    def weights(self) -> dict[str, Stored]:
        constants: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for index, field, value in _FIELD.findall(self._text):
            constants[index][field] = value
        # Constants for several devices lie in another order than they are listed.
        is_one_blob = len({fields.get("device_type") for fields in constants.values()}) == 1
        library, start, found = self._entry("wrapper.so") if is_one_blob else None, 0, {}
        for fields in constants.values():
            name = fields.get("original_fqn", fields["name"]).strip('"')
            dtype = fields["dtype"].removeprefix("cached_torch_dtype_")
            kind = fields["type"].rpartition("::")[2].rstrip(")").lower().removeprefix("tensor")
            weight = described(name, dtype, _numbers(fields["shape"]), kind)
            is_raw = fields["from_folded"] == "false" and "strided" in fields["layout"]
            place = _numbers(fields["stride"]), int(fields["offset"]), start
            found[name] = Stored(weight, library if is_raw else None, *place)
            start += int(fields["data_size"]) if fields["from_folded"] == "false" else 0
        return found


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def _port(path: str, index: int, check: str) -> Port:
    known: dict[int, sizes.Size] = {int(dim): "?" for dim, _, _ in _BOUND.findall(check)}
    known.update((int(dim), int(size)) for size, dim in _FIXED.findall(check))
    shape = tuple(known.get(dim, "?") for dim in range(max(known, default=-1) + 1))
    dtype = re.search(r"aoti_torch_dtype_(\w{1,32})\(", check)
    return Port(path, index, dtype[1] if dtype else "unknown", shape)
