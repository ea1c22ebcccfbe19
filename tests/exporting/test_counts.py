"""A size that comes from data stays a symbol in a file, unless Python needs its value."""

import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.testing import assert_close

from layerstack import export, grad, load, vmap

EXAMPLE = torch.tensor([0, 0, 1, 1])
OTHERS = [0, 0, 1, 2, 2], [0, 0, 0], [4, 0, 1, 3, 2, 2]


def atoms(owner):
    return torch.randn(len(owner), 3, dtype=torch.float64), torch.as_tensor(owner)


@pytest.fixture
def exported(tmp_path):
    def run(fn):
        export(fn, atoms(EXAMPLE), tmp_path / "f.pt2", dynamic_shapes=[{0: Dim("atoms")}] * 2)
        assert "int" not in globals()
        return load(tmp_path / "f.pt2")

    return run


def pooled(count):
    def energy(r, owner):
        return r.new_zeros(count(owner)).index_add(0, owner, r.sin().sum(1)).square().sum()

    return energy


def in_two_parts(r, owner):
    first, rest = r.split(torch.stack([(owner == 0).sum(), (owner > 0).sum()]).tolist())
    return first.sin().sum(0) * rest.cos().sum(0)


def two_reads(r, owner):
    return r.new_ones(int(owner.max()) + 1) * torch.arange(int(owner.flip(0).max()) + 1)


PROGRAMS = {
    "int": grad(pooled(lambda owner: int(owner.max()) + 1)),
    "item": grad(pooled(lambda owner: owner.max().item() + 1)),
    "int of item": pooled(lambda owner: int(owner.max().item()) + 1),
    "int of a float": pooled(lambda owner: int((owner.max() * 1.5).ceil() + 1)),
    "a tensor as a size": pooled(lambda owner: owner.max() + 1),
    "under vmap": lambda r, o: vmap(grad(pooled(lambda o: int(o.max()) + 1)), (0, None))(
        torch.stack([r, -r]), o
    ),
    "one_hot": lambda r, o: F.one_hot(o, int(o.max()) + 1).to(r).T @ r,
    "one_hot that counts": lambda r, o: F.one_hot(o).to(r).T @ r,
    "slice": grad(lambda r, o: r[: int((o == 0).sum())].sin().sum() / int(o.max() + 1)),
    "tolist": in_two_parts,
    "two reads": two_reads,
    "unique": lambda r, o: o.unique().shape[0] * r + o.bincount().max(),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_count_may_change(name, exported):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Python reads")
        loaded = exported(PROGRAMS[name])
    for args in map(atoms, OTHERS):
        assert_close(loaded(*args), PROGRAMS[name](*args))


def test_only_the_count_that_python_needs_is_pinned(exported):
    def fn(r, owner):
        for _ in range(int(owner.min()) + 2):
            r = r.sin()
        return pooled(lambda owner: int(owner.max()) + 1)(r, owner)

    with pytest.warns(UserWarning, match=r"(?s)Python reads.*owner\.min"):
        loaded = exported(fn)
    assert_close(loaded(*(args := atoms([0, 3, 2]))), fn(*args))
    with pytest.raises(RuntimeError, match="exported for a value of 0"):
        loaded(*atoms([1, 3, 2]))


@pytest.mark.parametrize(
    "fn",
    [
        lambda r, owner: r * {1: 2.0, 4: 3.0}[owner.max().item()],
        lambda r, owner: r * (2 if isinstance(n := owner.max().item(), int) and n == 1 else 3),
        lambda r, owner: r * torch.tril_indices(3, 3, owner.max().item()).sum(),
    ],
    ids=["key", "isinstance", "inside torch"],
)
def test_a_count_that_must_be_a_number_is_right_or_refused(fn, exported):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loaded = exported(fn)
    assert_close(loaded(*(args := atoms([1, 0, 1]))), fn(*args))
    try:
        got = loaded(*(args := atoms([4, 0, 1])))
    except RuntimeError as error:
        assert "exported for" in str(error)
    else:
        assert_close(got, fn(*args))


def promised(r, owner):
    count = owner.max().item()
    torch._check(count < 3)
    return r if count < 3 else -r


@pytest.mark.parametrize(
    "fn",
    [
        promised,
        lambda r, owner: torch.ones(int(owner.max()) + 2) + r,
        lambda r, owner: torch.ones(owner.nonzero().shape[0] + 1) + r,
    ],
    ids=["check", "read", "mask"],
)
def test_what_was_assumed_of_a_count_is_checked(fn, exported):
    loaded = exported(fn)
    assert_close(loaded(*(args := atoms([1, 0, 1]))), fn(*args))
    with pytest.raises(RuntimeError):
        loaded(*atoms([4, 1, 1]))


def test_int_stays_itself_for_everything_else(exported):
    seen = []

    def fn(r, owner):
        thread = threading.Thread(target=lambda: seen.append(int(torch.tensor(2.5))))
        thread.start()
        thread.join()
        assert isinstance(3, int) and issubclass(bool, int) and int in {int}
        return r.new_zeros(int(owner.max()), int("11", 2), int(2.5), int.from_bytes(b"\1", "big"))

    assert exported(fn)(*atoms([5, 0])).shape == (5, 3, 2, 1)
    assert set(seen) == {2}
