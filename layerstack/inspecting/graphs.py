"""Reading the JSON in which `torch.export` saves a graph. Nothing in it is imported or run."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from layerstack.inspecting import sizes, tree_specs
from layerstack.inspecting.contents import Guard, Operation, Port
from layerstack.inspecting.tree_specs import Form
from layerstack.inspecting.weights import dtype_name

Json = dict[str, Any]
_FRAME = re.compile(
    r'^\s{0,8}File "([^"\n]*)", line (\d{1,9})[^\n]*(?:\n    ([^\n]*))?', re.MULTILINE
)
_FRAMEWORK = re.compile(r"[/\\]torch[/\\]|^<eval_with_key")


def form_of_spec(spec: Json, fields: Json) -> Form:
    """Turn one of torch's saved tree specs into a form. Every leaf is called a tensor."""
    if spec["type"] is None:
        return {"kind": "tensor"}
    items = [form_of_spec(child, fields) for child in spec["children_spec"]]
    name, context = spec["type"].rpartition(".")[2], spec["context"]
    if name == "namedtuple":
        keys = fields.get(context, {}).get("field_names")
    elif isinstance(context, dict):
        keys = context.get("dict_context")
    else:
        keys = json.loads(context) if isinstance(context, str) and context[:1] == "[" else None
    # A dataclass lists its fields, then those that are None.
    if keys and isinstance(keys[0], list):
        keys = keys[0]
    if not isinstance(keys, list) or len(keys) != len(items):
        return {"kind": "list", "keys": list(range(len(items))), "items": items}
    return {"kind": "dict" if "dict" in name.lower() else "object", "keys": keys, "items": items}


def trees_of(signature: Json, fields: Json) -> tuple[dict[str, Form], Form]:
    """Return the forms of the arguments, by name, and that of the result."""
    given, result = (
        form_of_spec(json.loads(signature[key])[1], fields) for key in ("in_spec", "out_spec")
    )
    args, kwargs = given["items"]
    names = list(signature.get("forward_arg_names") or ())
    if len(set(names)) < len(args["items"]):
        names = [f"arg{i}" for i in args["keys"]]
    inputs = dict(zip(names, args["items"], strict=False))
    return {**inputs, **dict(zip(kwargs["keys"], kwargs["items"], strict=True))}, result


def paths_of(trees: dict[str, Form]) -> list[str]:
    return [path for name, form in trees.items() for path, _ in tree_specs.leaves(form, name)]


class SavedGraph:
    def __init__(self, program: Json) -> None:
        self._program, self._module = program, program["graph_module"]
        self.graph: Json = self._module["graph"]
        self.torch_version = str(program.get("torch_version", "unknown"))

    def trees(self) -> tuple[dict[str, Form], Form]:
        fields = self._module.get("treespec_namedtuple_fields", {})
        return trees_of(self._module["module_call_graph"][0]["signature"], fields)

    def inputs(self, trees: dict[str, Form]) -> list[Port]:
        specs = self._specs("input_specs", "user_input", "constant_input")
        return self._ports(paths_of(trees), [spec.get("arg") or spec["value"] for spec in specs])

    def outputs(self, form: Form) -> list[Port]:
        specs = self._specs("output_specs", "user_output", "loss_output")
        return self._ports(paths_of({tree_specs.OUTPUT: form}), [spec["arg"] for spec in specs])

    def _specs(self, which: str, *kinds: str) -> list[Json]:
        specs = self._module["signature"][which]
        return [spec[kind] for spec in specs for kind in kinds if kind in spec]

    def _ports(self, paths: list[str], arguments: list[Json]) -> list[Port]:
        ports, count = [], 0
        for path, argument in zip(paths, arguments, strict=True):
            ((kind, value),) = argument.items()
            if kind != "as_tensor":
                is_symbolic = isinstance(value, dict)
                value = None if kind == "as_none" or is_symbolic else value
                ports.append(Port(path, None, kind.removeprefix("as_"), value=value))
                continue
            meta = self.graph["tensor_values"][value["name"]]
            shape = tuple(map(sizes.size_of, meta["sizes"]))
            device = str(meta["device"]["type"])
            if meta["device"]["index"] is not None:
                device += f":{meta['device']['index']}"
            ports.append(Port(path, count, dtype_name(meta["dtype"]), shape, device))
            count += 1
        return ports

    def weight_names(self) -> dict[str, str]:
        """Map the graph's name for each weight to the module's."""
        kinds = ("parameter", "buffer", "tensor_constant")
        return {
            spec["arg"]["name"]: spec[f"{kind}_name"]
            for kind in kinds
            for spec in self._specs("input_specs", kind)
        }

    def ranges(self) -> sizes.Ranges:
        def bound(value: Any) -> int | None:
            return None if value is None else int(value)

        return {
            name: (bound(limits["min_val"]), bound(limits["max_val"]))
            for name, limits in self._program["range_constraints"].items()
            if name.isidentifier()
        }

    def operations(self) -> list[Operation]:
        return [_operation(node) for node in _all_nodes(self.graph)]

    def guards(self) -> list[Guard]:
        found = [Guard(sizes.spell_range(name, *ends)) for name, ends in self.ranges().items()]
        found += (Guard(str(code)) for code in self._program.get("guards_code", ()))
        for node in _all_nodes(self.graph):
            message = arguments_of(node).get("assert_msg")
            if message is not None:
                op = _operation(node)
                found.append(Guard(str(message["as_string"]), op.file, op.line))
        return found


def arguments_of(node: Json) -> Json:
    return {each["name"]: each["arg"] for each in node["inputs"]}


def _all_nodes(graph: Json) -> Iterator[Json]:
    for node in graph["nodes"]:
        yield node
        for each in node["inputs"]:
            if "as_graph" in each["arg"]:
                yield from _all_nodes(each["arg"]["as_graph"]["graph"])


def _operation(node: Json) -> Operation:
    name, metadata = node["target"].removeprefix("torch.ops."), node["metadata"]
    innermost = metadata.get("nn_module_stack", "").rpartition(";")[2].split(",")
    module = innermost[1] if len(innermost) > 2 else ""
    frames = _FRAME.findall(metadata.get("stack_trace", ""))
    frames = [frame for frame in frames if not _FRAMEWORK.search(frame[0])] or frames
    if not frames:
        return Operation(name, module)
    file, line, source = frames[-1]
    return Operation(name, module, file, int(line), source.strip() or None)
