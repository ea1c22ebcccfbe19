"""Programs that index at positions, or pass numbers, which differ between examples."""

import collections

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as nnf
from torch.testing import assert_close

import layerstack as ls
from tests.nestings import ALL, FUNCTIONAL, MAPPED, REVERSE, program, under
from tests.oracles import loop, rand


def grid(x):
    return torch.outer(x.sin(), x.cos() + 2)


@under(ALL)
def test_linear_interpolation_in_a_table():
    table = rand(9, 2)

    def interpolate(x):
        position = x[0].sigmoid() * 7
        cell = position.detach().floor().long()
        return torch.lerp(table[cell], table[cell + 1], position - cell)

    return interpolate


@program(ALL)
def test_gaussian_elimination_with_pivoting(x):
    m = grid(x) + torch.diag(x)
    for k in range(2):
        pivot = m[k:, k].abs().argmax() + k
        row = m[pivot].clone()
        m[pivot] = m[k].clone()
        m[k] = row
        m[k + 1 :] -= torch.outer(m[k + 1 :, k].clone() / row[k], row)
    return m


@program(ALL)
def test_writes_through_a_row(x):
    m, i, j = grid(x), x.argmax(), x.argmin()
    m[i][j] = x[0]
    m[j].mul_(3)
    m[:, i] += x
    m[i][1:][0].add_(x[1])
    return m


@program(MAPPED)
def test_writes_through_a_detached_row(x):
    m = grid(x)
    m[x.argmax()].data.add_(1)
    m[x.argmin()].detach()[1:].zero_()
    return m


@program(ALL)
def test_a_row_sees_later_writes(x):
    m, i, j = grid(x), x.argmax(), x.argmin()
    row, column, entry = m[i], m[:, j][1:], m[i][j]
    m.mul_(2)
    row.add_(x)
    return torch.cat([row, column, entry[None], m.flatten()])


@program(ALL)
def test_histogram_in_fresh_zeros(x):
    counts = torch.zeros(3, 2, dtype=x.dtype)
    first = counts[x.argmax() % 3]
    for value in x:
        counts[(value > 0).long() + (value > 1).long(), 1] += value.exp()
    return counts + first


@program(ALL)
def test_cursor_moves_after_the_read(x):
    cursor = x[:2].argmax()
    seen = grid(x)[cursor]
    cursor += 1
    return seen * grid(x)[cursor]


@program(ALL)
def test_sliding_window(x):
    signal, start = torch.cat([x, x.exp()]), x.argmax()
    signal[start + 1 : start + 3] *= 2
    signal.narrow(0, start, 2).add_(x[:2])
    return signal[start : start + 4] * signal.select(0, start)


@program(ALL)
def test_padding_after_a_length_is_cleared(x):
    m = grid(x)
    m[1:, x.argmax() :] = 0
    m[..., : x.argmin() : 2] = x[0]
    m[None, x.argmin() :, 3] = 1
    m[..., : x.argmax(), None] = x[1]
    m[x.argmin(), x.argmax() :] = 2
    return m


@program(ALL)
def test_assignment_under_a_truth_among_other_indices(x):
    y, truth = torch.stack([x, x.sin()]), x.flatten()[0] > x.flatten()[1]
    y[truth, 1] = x.sum()
    y[0, ..., ~truth, 1:] = 2.0
    return y


@program(ALL)
def test_masked_assignment_to_a_number(x):
    y = x.sum()
    y[y < 0] = 0.5
    return y


@program(ALL)
def test_list_of_positions(x):
    return grid(x)[:, [x.argmax(), 0, x.argmin()]]


ITEMS = [
    "i",
    "j",
    "i:i+2",
    "j-2:j:1",
    "0",
    "-1",
    ":",
    "1:",
    "None",
    "ids",
    "[1, 0]",
    "mask",
    "True",
]


@settings(max_examples=150)
@given(
    items=st.lists(st.sampled_from(ITEMS), min_size=1, max_size=3),
    ellipsis=st.none() | st.integers(0, 3),
    shared=st.booleans(),
)
def test_any_index_reads_and_writes_as_in_a_loop(items, ellipsis, shared):
    if ellipsis is not None:
        items.insert(ellipsis, "...")
    index = eval(
        f"lambda i, j, ids, mask: numpy.s_[{', '.join(items)},]", {"numpy": __import__("numpy")}
    )
    xs, mask = rand(3, 4, 4, 4, 4), torch.tensor([True, False, False, True])
    others = (
        torch.tensor([0, 2, 1]),
        torch.tensor([4, 2, 3]) - 0,
        torch.tensor([[0, 1], [3, 2], [1, 3]]),
    )
    others[1].clamp_(max=3)

    def f(x, i, j, ids):
        x = xs[0].clone() if shared else x.clone()
        where = index(i, j, ids, mask)
        part = x[where].clone()
        x[where] = part * 2
        x[where].add_(1)
        return part, x

    assert_close(ls.vmap(f)(xs, *others), loop(f, xs, *others))


@pytest.mark.parametrize("f", [lambda x, i: x[i], lambda x, i: x.narrow(0, i, 2)])
@pytest.mark.parametrize("position", [4, -5])
def test_a_position_out_of_range_raises(f, position):
    with pytest.raises(IndexError):
        ls.vmap(f)(rand(2, 4).cpu(), torch.tensor([0, position]).cpu())


def test_an_empty_window_may_start_at_either_end_but_not_beyond():
    empty, xs = ls.vmap(lambda x, i: x.narrow(0, i, 0)), rand(2, 4).cpu()
    assert empty(xs, torch.tensor([4, -4]).cpu()).shape == (2, 0)
    for position in (5, -5):
        with pytest.raises(IndexError):
            empty(xs, torch.tensor([0, position]).cpu())


def test_slices_of_different_lengths_can_be_reduced_but_not_returned():
    xs, ns = rand(2, 4), torch.tensor([1, 3])
    assert_close(ls.vmap(lambda x, n: x[:n].sum())(xs, ns), loop(lambda x, n: x[:n].sum(), xs, ns))
    with pytest.raises(ls.DivergenceError):
        ls.vmap(lambda x, n: x[:n])(xs, ns)


def test_a_write_through_a_row_of_a_captured_table_raises():
    table = rand(4, 2)
    with pytest.raises(ls.SharedWriteError):
        ls.vmap(lambda i: table[i].add_(1))(torch.tensor([0, 3]))


def test_a_write_through_a_row_reaches_the_callers_batch():
    xs, rows = rand(3, 4, 2), torch.tensor([3, 0, 1], dtype=torch.int16)
    want = xs.clone()
    want[range(3), rows.long()] = 0
    with torch.inference_mode():
        ls.vmap(lambda x, i: x[i].zero_())(xs, rows)
    assert_close(xs, want)


@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
@program(MAPPED + FUNCTIONAL + REVERSE)
def test_constructors_make_constants(x):
    a, b = x[0], x[1]
    pieces = [
        torch.tensor([[a, 1], [2.5, b]]).flatten(),
        torch.as_tensor((a, b)),
        x.new_tensor([x.argmax(), b > 0]),
        torch.tensor([x[:1], x[1:2]], dtype=torch.float32),
        torch.full((2,), a.detach()),
        torch.full_like(x, x.argmax()),
        x.new_full((1,), fill_value=b.detach()),
    ]
    return torch.cat(pieces) * x.sum()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.float64, torch.complex64])
def test_constructors_infer_the_dtype_of_a_loop(dtype):
    def f(a):
        return (
            torch.tensor([a, a]),
            torch.tensor([a, 1]),
            torch.tensor([0.5, a]),
            torch.full((2,), a),
        )

    values = torch.tensor([0, 1, 2]).to(dtype)
    assert_close(ls.vmap(f)(values), loop(f, values))


@pytest.mark.filterwarnings("ignore::layerstack.LoopWarning")
@program(MAPPED + FUNCTIONAL + REVERSE)
def test_mapped_numbers_as_options(x):
    a, k = x[0].detach().abs(), x.argmax()
    pieces = [
        torch.add(x, x.sin(), alpha=a),
        x.clone().addcmul_(x, x, value=a),
        nnf.leaky_relu(x, a),
        nnf.hardtanh(x, -a, a + k),
        x.clone().clamp_(a, 5.0),
        torch.roll(x, k, 0),
        nnf.pad(x, (1, 0), value=a),
        grid(x).tril(k).sum(0),
    ]
    return torch.cat(pieces)


@pytest.mark.parametrize(
    "f", [lambda x, k: x.topk(k)[0].sum(), lambda x, k: x.view(2, 2).transpose(0, k - 1)]
)
def test_a_number_that_decides_a_shape_or_a_view_raises(f):
    with pytest.raises(ls.DivergenceError):
        ls.vmap(f)(rand(2, 4), torch.tensor([1, 2]))


def test_a_number_that_requires_grad_raises_as_in_a_loop():
    with pytest.raises(TypeError):
        ls.grad(lambda xs: ls.vmap(lambda a: torch.full((2,), a))(xs).sum())(rand(3))


Pair = collections.namedtuple("Pair", "row column")
INDICES = {
    "positions": [0, 1],
    "one position": [1],
    "no position": [],
    "a range": range(2),
    "a size": torch.Size([1, 2]),
    "a named tuple": Pair(1, 2),
    "no column": (slice(None), []),
    "truths": (slice(None), [True, False, True]),
    "a list of lists": [[0, 1], [2, 0]],
    "a list with a slice": [slice(1, None), 2],
}


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("index", INDICES.values(), ids=INDICES)
def test_a_python_sequence_indexes_a_selection_as_it_does_any_tensor(index):
    def f(x, keep):
        rows = x[keep]
        read = rows[index].sum()
        rows[index] = 0.0
        return read, rows.sum(0)

    xs, keeps = rand(2, 4, 3), torch.tensor([[1, 1, 1, 0], [0, 1, 1, 0]]).bool()
    assert_close(ls.vmap(f)(xs, keeps), loop(f, xs, keeps))


@program(MAPPED)
def test_a_mapped_position_beside_an_empty_list_and_in_a_named_tuple(x):
    m, i = grid(x), x.argmax()
    return torch.cat([m[i, []], m[Pair(i, slice(1, 3))]])


@pytest.mark.filterwarnings("ignore::layerstack.LoopWarning")
def test_each_example_keeps_the_sign_of_a_zero_that_it_passes_as_a_number():
    def f(x, value):
        return 1 / nnf.threshold(x, 100.0, value)

    xs, values = rand(4, 2), torch.tensor([0.0, -0.0, 2.0, torch.nan])
    assert_close(ls.vmap(f)(xs, values), loop(f, xs, values), equal_nan=True)
