"""What a saved function keeps, what it checks, and what cannot be saved."""

import dataclasses
import inspect
import os
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import layerstack
from layerstack import ArgumentError, TransformError, UnsupportedError, export, grad, load, vmap
from layerstack.exporting import manifest

pytestmark = pytest.mark.filterwarnings("error:Python reads")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "f.pt2"


def line_of(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return first + next(i for i, line in enumerate(lines) if text in line)


@dataclasses.dataclass(frozen=True)
class Atoms:
    pos: torch.Tensor
    kind: str


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


def nested(atoms, extra, gain):
    y = atoms.pos * extra["a"][0] - extra["b"] * gain
    return {"pair": Pair(y.min(), y.max()), "atoms": [Atoms(y, atoms.kind)], "none": None}


@dataclasses.dataclass
class Cloud:
    pos: torch.Tensor
    gain: dataclasses.InitVar[float]

    def __post_init__(self, gain):
        self.centre, self.factor, self.describe = self.pos.mean(), gain, str


def test_attributes_of_a_dataclass_beyond_its_fields_are_inputs_or_checked(path):
    def centred(cloud):
        return (cloud.pos - cloud.centre) * cloud.factor

    export(centred, (Cloud(torch.randn(3), 2.0),), path)
    other = Cloud(torch.randn(3), 2.0)
    other.unrelated = 1
    assert_close(load(path)(other), centred(other))
    with pytest.raises(ArgumentError, match=r"cloud\.factor"):
        load(path)(Cloud(other.pos, 3.0))


def test_load_keeps_the_signature_and_the_containers(path):
    x, a, b = torch.randn(3, 4, 2)
    shapes = {"atoms": {"pos": {0: Dim("n")}}}
    export(nested, (Atoms(x, "C"), {"a": (a[0],), "b": b[0]}, 2), path, dynamic_shapes=shapes)
    loaded = load(path)
    assert list(inspect.signature(loaded).parameters) == ["atoms", "extra", "gain"]
    args = Atoms(torch.randn(2, 7).T, "C"), {"b": a[1], "a": (b[1],)}
    found, wanted = loaded(*args, gain=2), nested(*args, 2)
    assert type(found["pair"]) is Pair
    assert_close(found["pair"], wanted["pair"])
    assert_close(found["atoms"][0].pos, wanted["atoms"][0].pos)
    assert (type(found["atoms"][0]), found["atoms"][0].kind, found["none"]) == (Atoms, "C", None)
    for wrong, message in [
        ((*args, 3), "holds only for 2"),
        ((args[0], {"a": (b[1],)}, 2), "keys"),
        ((Atoms(x.double(), "C"), args[1], 2), r"(?s)atoms\.pos.*float64"),
        ((Atoms(x.T, "C"), args[1], 2), r"\[2, 4\]"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            loaded(*wrong)


@pytest.mark.slow
def test_the_file_runs_where_layerstack_is_not_installed(path, tmp_path):
    layer, x = nn.Linear(3, 1), torch.randn(6, 3)
    fn = vmap(grad(lambda atoms: layer(atoms["pos"]).sin().sum()))
    export(fn, ({"pos": x[:4]},), path, dynamic_shapes=[{"pos": {0: Dim("n")}}])
    torch.save((x, (layer(x).cos() * layer.weight).detach()), tmp_path / "data.pt")
    script = (
        "import sys; sys.modules['layerstack'] = None; import torch; x, y = torch.load('data.pt');"
        "torch.testing.assert_close(torch.export.load('f.pt2').module()({'pos': x})['pos'], y)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_the_plain_module_takes_any_strides(path):
    export(lambda x: x.reshape(-1) * 2, (torch.ones(2, 3),), path)
    x = torch.randn(3, 2).T
    assert_close(torch.export.load(path).module()(x), x.reshape(-1) * 2)


def test_an_argument_that_is_also_captured_or_repeated_stays_apart(path):
    w, a, b = torch.randn(3, 4)
    export(lambda x, y: x * w - y, (w, w), path)
    assert_close(load(path)(a, b), a * w - b)


def test_writes_are_saved_and_export_takes_its_own_back(path):
    norm, x = nn.BatchNorm1d(3), torch.randn(5, 3)

    def fn(x, total):
        total += norm(x)[0]
        return norm.running_mean * 1

    total = torch.zeros(3)
    export(fn, (x, total), path)
    assert not total.any()
    assert not norm.running_mean.any()
    loaded, other = load(path), torch.zeros(6)[::2]
    for _ in range(2):
        assert_close((loaded(x, other), other), (fn(x, total), total))


def test_backward_inside_leaves_no_gradient_behind(path):
    layer, x = nn.Linear(3, 1), torch.randn(3)

    def force(x):
        layer(x.requires_grad_()).sum().backward()
        return x.grad

    export(force, (x,), path)
    assert layer.weight.grad is None
    assert_close(load(path)(x), layer.weight[0])


def test_random_numbers_are_drawn_on_each_call(path):
    def fn(x):
        return x + torch.rand_like(x)

    x, state = torch.zeros(4), torch.get_rng_state()
    export(fn, (x,), path)
    assert torch.equal(torch.get_rng_state(), state)
    loaded = load(path)
    assert not torch.equal(loaded(x), loaded(x))


def branching(x):
    if x.sum() > 0:
        return x.sin().sum()
    return x.cos().sum()


@pytest.mark.parametrize("transform", [grad, lambda f: vmap(grad(f))], ids=["grad", "vmap"])
def test_a_python_branch_becomes_a_check_with_its_line(transform, path):
    x, line = torch.rand(4, 3), line_of(branching, "if x.sum()")
    with pytest.warns(UserWarning, match=rf"(?s)line {line}.*cond, while_loop and scan") as caught:
        export(transform(branching), (x,), path, dynamic_shapes=[{0: Dim("n")}])
    assert sum("Python reads" in str(each.message) for each in caught) == 1
    assert any(guard.line == line for guard in layerstack.inspect(path).guards)
    for run in (load(path), torch.export.load(path).module()):
        assert_close(run(x[:3] + 1), (x[:3] + 1).cos())
        for other in (-x, x * x.new_tensor([[-99.0], [1], [1], [1]])):
            with pytest.raises(RuntimeError, match=rf"test_export.py, line {line}: if x.sum"):
                run(other)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * x[0].item(),
        lambda x: x * x.tolist()[1],
        lambda x: x + 1 if torch.equal(x, x.abs()) else x,
        lambda x: x + 1 if torch.allclose(x, x.abs()) else x,
        lambda x: x * len(x[x > 0]),
    ],
    ids=["item", "tolist", "equal", "allclose", "count"],
)
def test_no_value_is_baked_in_silently(fn, path):
    x = torch.rand(3) + 1
    with pytest.warns(UserWarning, match="Python reads"):
        export(fn, (x,), path)
    assert_close(load(path)(x), fn(x))
    with pytest.raises(RuntimeError, match=r"test_export\.py, line"):
        load(path)(-x)


def test_a_mask_may_select_any_number_of_elements(path):
    export(grad(lambda x: x[x > 0].square().sum()), (torch.tensor([1.0, -2, 3, 4]),), path)
    x = torch.tensor([-1.0, 2, -3, -4])
    assert_close(load(path)(x), 2 * x.relu())


def test_reading_a_captured_value_is_no_branch_on_the_inputs(path):
    step = torch.tensor(3)
    export(lambda x: x * step.item(), (torch.ones(2),), path)
    assert load(path)(torch.ones(2)).tolist() == [3, 3]


def test_a_branch_on_a_size_is_checked(path):
    def fn(x):
        return x + 1 if x.shape[0] % 2 else x - 1

    export(fn, (torch.ones(5),), path, dynamic_shapes=[{0: Dim.AUTO}])
    assert_close(load(path)(torch.ones(7)), fn(torch.ones(7)))
    with pytest.raises((RuntimeError, AssertionError), match="2"):
        load(path)(torch.ones(6))


def test_a_branch_on_the_range_of_a_size_narrows_it(path):
    def fn(x):
        return x + 1 if x.shape[0] > 4 else x - 1

    with pytest.raises(UnsupportedError, match="dynamic_shapes") as caught:
        export(fn, (torch.ones(3),), path, dynamic_shapes=[{0: Dim("n")}])
    assert caught.value.line.line == line_of(fn, "> 4")
    export(fn, (torch.ones(3),), path, dynamic_shapes=[{0: Dim.AUTO}])
    assert_close(load(path)(torch.ones(4)), torch.zeros(4))
    with pytest.raises(ValueError, match="<= 4"):
        load(path)(torch.ones(5))


def test_a_tensor_made_of_sizes_stays_dynamic(path):
    def fn(x):
        n = x.shape[0]
        inside = vmap(lambda row: row * row.new_tensor([n, n / 2]))(x)
        return inside + torch.tensor([n, 0.5]), torch.tensor(n), torch.as_tensor(x.shape)

    export(fn, (torch.ones(3, 2),), path, dynamic_shapes=[{0: Dim("n")}])
    assert_close(load(path)(torch.ones(5, 2)), fn(torch.ones(5, 2)))


def test_a_branch_on_a_count_of_elements_is_refused(path):
    def fn(x):
        return x + 1 if x.numel() > 99 else x - 1

    with pytest.raises(UnsupportedError, match="dynamic_shapes"):
        export(fn, (torch.ones(3, 4),), path, dynamic_shapes=[{0: Dim("n")}])


def test_a_size_that_python_fixes_is_refused_with_the_line(path):
    def fn(x):
        return x / len(x)

    with pytest.raises(UnsupportedError, match="dynamic_shapes") as caught:
        export(fn, (torch.ones(5),), path, dynamic_shapes=[{0: Dim("n")}])
    assert caught.value.line.line == line_of(fn, "len(x)")


class NumpySine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(np.sin(x.detach().cpu().numpy())).to(x.device)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


@pytest.mark.filterwarnings("ignore::layerstack.LoopWarning")
@pytest.mark.parametrize("transform", [lambda f: f, grad, lambda f: vmap(grad(f))])
def test_a_numpy_body_is_refused_by_name_and_line(transform, path):
    with pytest.raises(
        UnsupportedError, match=r"export cannot save (NumpySine\.)?forward"
    ) as caught:
        export(transform(lambda x: NumpySine.apply(x).sum()), (torch.ones(2, 3),), path)
    assert caught.value.line.line == line_of(NumpySine, "np.sin")


def test_what_a_file_cannot_hold_is_refused(path):
    x, generator = torch.ones(2), torch.Generator(torch.get_default_device())
    with pytest.raises(UnsupportedError, match=r'output\["f"\]'):
        export(lambda x: {"f": print}, (x,), path)
    with pytest.raises(UnsupportedError, match="generator"):
        export(lambda x: x + torch.rand(2, generator=generator), (x,), path)
    with pytest.raises(UnsupportedError, match="no tensor"):
        export(lambda x: (x, x.shape[0]), (x,), path, dynamic_shapes=[{0: Dim("n")}])
    with pytest.raises(TypeError, match=r"\(x,\)"):
        export(torch.sin, x, path)
    assert os.listdir(path.parent) == []


def test_a_loaded_function_can_be_mapped_but_not_differentiated(path):
    x = torch.randn(4, 3)
    export(grad(lambda x: x.sin().sum()), (x[0],), path)
    assert_close(vmap(load(path))(x), x.cos())
    with pytest.raises(UnsupportedError, match="no derivatives"):
        grad(lambda x: load(path)(x).sum())(x[0])


def test_a_program_that_differs_from_eager_leaves_the_old_file(path):
    path.write_bytes(b"old")
    counter = iter(range(100))
    with pytest.raises(TransformError, match="output differs from eager"):
        export(lambda x: x + next(counter), (torch.ones(2),), path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", [path.name])


def test_an_interrupted_export_leaves_the_old_file(path, monkeypatch):
    def interrupt(draft, *rest):
        assert os.path.getsize(draft)
        raise KeyboardInterrupt

    path.write_bytes(b"old")
    monkeypatch.setattr(manifest, "annotate", interrupt)
    with pytest.raises(KeyboardInterrupt):
        export(torch.sin, (torch.ones(2),), path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", [path.name])


def test_no_fake_tensor_is_left_in_the_program(path):
    class Remembering(nn.Module):
        last = None

        def forward(self, x):
            self.last = x * 2
            return self.last + 1

    module = Remembering()
    with pytest.warns(UserWarning, match="assigns `last`"):
        export(module, (torch.ones(2),), path)
    assert module.last.tolist() == [2, 2]


def test_without_a_compiler_it_names_its_own_option(path):
    from torch._inductor import config

    missing = config.patch({"cpp.cxx": ("/no/such/compiler",)})
    with missing, pytest.raises(UnsupportedError, match=r"export cannot(.|\n)*native=False"):
        export(torch.sin, (torch.ones(2),), path, native=True)
