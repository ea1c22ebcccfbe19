import collections

import pytest
import torch
from torch.testing import assert_close

import layerstack
from layerstack import debug_unwrap, grad, register_batching_rule, vmap
from tests.oracles import loop, peak_bytes, rand

Pair = collections.namedtuple("Pair", "a b")


def test_in_dims_mirror_the_arguments():
    a, b, c = rand(4, 2), rand(2, 4), rand(2)
    mapped = vmap(lambda p, d, n: p.a + p.b + d["c"] * n, (Pair(0, -1), {"c": None}, None))
    assert_close(mapped(Pair(a, b), {"c": c}, 3), a + b.T + 3 * c)


def test_dict_dims_match_by_key_not_by_position():
    a, b = rand(3, 3), rand(3, 3)
    out = vmap(lambda d: d, ({"b": 1, "a": 0},), {"b": 0, "a": 1})({"a": a, "b": b})
    assert_close(out, {"a": a.T, "b": b.T})


def test_keyword_arguments_pass_through_whatever_their_names():
    xs, w = rand(4, 2), rand(2)
    mapped = vmap(lambda x, func, chunk_size, batch_size: x * func + chunk_size + batch_size)
    assert_close(mapped(xs, func=w, chunk_size=1, batch_size=2), xs * w + 3)


@pytest.mark.parametrize("out_dim", [0, 1, -1, -2])
def test_a_shared_result_is_stacked_at_its_out_dim(out_dim):
    c = rand(3)
    out = vmap(lambda x: c, out_dims=out_dim)(rand(3))
    assert_close(out, torch.stack([c] * 3, out_dim))
    assert out.is_contiguous()


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_out_dims_none_returns_the_very_object(chunk_size):
    c = rand(3)
    out = vmap(lambda x: (x, c, "label"), out_dims=(0, None, None), chunk_size=chunk_size)(rand(5))
    assert out[1] is c
    assert out[2] == "label"


def test_out_dims_none_allows_a_tensor_of_an_outer_vmap():
    xs = rand(2, 3)
    assert_close(vmap(lambda x: vmap(lambda _: x.sin(), out_dims=None)(x))(xs), xs.sin())


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_edge_forms_of_results(chunk_size):
    xs = rand(3, 2)
    assert_close(vmap(torch.sin, out_dims=(1,), chunk_size=chunk_size)(xs), xs.sin().T)
    assert vmap(lambda x: (), chunk_size=chunk_size)(xs) == ()
    assert vmap(torch.sin, chunk_size=chunk_size)(xs[:0]).shape == (0, 2)


def test_an_argument_is_aliased():
    xs = rand(3, 2)
    assert vmap(lambda x: debug_unwrap(x) is xs)(xs)
    doubled = xs * 2
    vmap(lambda x: x.mul_(2), chunk_size=2)(xs)
    assert_close(xs, doubled)


def test_the_function_sees_one_example():
    def f(x):
        assert (x.shape, x.stride(), x.is_contiguous()) == ((2, 4), (12, 1), False)
        assert debug_unwrap(x).shape == (2, 3, 4)
        return x.sin().view(8)

    xs = rand(2, 3, 4)
    assert_close(vmap(f, 1)(xs), xs.sin().transpose(0, 1).reshape(3, 8))


def test_a_zero_dim_example_promotes_as_one():
    xs, half = rand(3), torch.ones(2, dtype=torch.float16)
    assert_close(vmap(lambda x: x * half)(xs), loop(lambda x: x * half, xs))
    assert_close(vmap(lambda x: x.float() * xs[0])(xs), loop(lambda x: x.float() * xs[0], xs))


def test_chunks_are_consecutive_slices():
    seen = []
    vmap(lambda x: seen.append(debug_unwrap(x).tolist()), chunk_size=2)(torch.arange(5))
    assert seen == [[0, 1], [2, 3], [4]]


def test_peak_memory_is_bounded_by_the_chunk():
    xs = torch.randn(64, 100, device="cpu")

    def peak(count, chunk_size):
        mapped = vmap(grad(lambda x: x.outer(x).sin().sum()), chunk_size=chunk_size)
        return peak_bytes(lambda: mapped(xs[:count]))

    assert peak(64, 4) < 1.2 * peak(4, None) < peak(64, None) / 8


def test_the_name_is_kept():
    assert vmap(grad(loop)).__name__ == "loop"


@pytest.mark.parametrize(
    ("options", "args", "error", "cause"),
    [
        ({"in_dims": [0]}, [(2,)], ValueError, "must be an int, or a tuple"),
        ({"in_dims": None}, [(2,)], ValueError, "must be an int, or a tuple"),
        ({"in_dims": (0, 0)}, [(2,)], ValueError, "has 1 positional"),
        ({"in_dims": ((0,),)}, [(2,)], ValueError, "does not mirror"),
        ({"in_dims": 1}, [(2,)], ValueError, r"args\[0\] is a float64 tensor of shape \(2,\)"),
        ({"in_dims": (None,)}, [(2,)], ValueError, "No tensor is mapped"),
        ({"in_dims": True}, [(2, 2)], TypeError, "bool"),
        ({}, [], ValueError, "No tensor is mapped"),
        ({}, [(2,), 3], ValueError, r"args\[1\] is a Python int"),
        ({}, [(2,), (3,)], ValueError, r"args\[0\] has 2 examples, but args\[1\] has 3"),
        ({"out_dims": [0]}, [(2,)], ValueError, "does not mirror"),
        ({"out_dims": "0"}, [(2,)], ValueError, "does not mirror"),
        ({"out_dims": None}, [(2,)], ValueError, "differs between the examples"),
        ({"out_dims": 1}, [(2,)], IndexError, "has 1 dims"),
        ({"chunk_size": 0}, [(2,)], ValueError, "at least one"),
        ({"chunk_size": 1.5}, [(2,)], TypeError, "whole number"),
        ({"randomness": "any"}, [(2,)], RuntimeError, "not one of its modes"),
        ({"divergence": "any"}, [(2,)], RuntimeError, "not one of its modes"),
    ],
)
def test_bad_input_names_the_cause_and_the_line(options, args, error, cause):
    args = [rand(*arg) if isinstance(arg, tuple) else arg for arg in args]
    with pytest.raises(error, match=cause) as caught:
        vmap(lambda *xs: xs[0], **options)(*args)
    assert isinstance(caught.value, layerstack.LayerstackError)
    assert "vmap(lambda *xs: xs[0], **options)(*args)" in str(caught.value)


def test_a_dim_out_of_range_is_reported_for_one_example():
    with pytest.raises(IndexError, match=r"\[-1, 0\], but got 1"):
        vmap(lambda x: x.sum(1))(rand(2, 3))


def test_a_shared_write_names_the_op_the_line_and_a_way_out():
    total = torch.zeros(3, dtype=torch.float64)
    with pytest.raises(layerstack.SharedWriteError) as caught:
        vmap(lambda x: total.add_(x))(rand(8, 3))
    for part in ("aten.add_", "total.add_(x)", "shared by all 8 examples", "out of place"):
        assert part in str(caught.value)


def test_an_escaped_tensor_is_refused_even_by_a_later_vmap():
    kept, xs = [], rand(3, 2)
    vmap(kept.append)(xs)
    assert kept[0].shape == (2,)
    assert repr(kept[0]).startswith("vmap")
    for use in (lambda: kept[0] + 1, lambda: vmap(lambda x: x + kept[0])(xs), kept[0].tolist):
        with pytest.raises(layerstack.EscapedTensorError, match="has ended"):
            use()


def test_an_op_with_no_rule_is_looped_with_one_warning_until_it_gets_one():
    @torch.library.custom_op("test_vmap::centre", mutates_args=())
    def centre(x: torch.Tensor) -> torch.Tensor:
        return x - x.mean()

    xs = rand(4, 3)
    with pytest.warns(layerstack.LoopWarning, match="batching rule") as caught:
        assert_close(vmap(lambda x: centre(centre(x)))(xs), loop(centre, xs))
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.warns(layerstack.LoopWarning):
        assert vmap(centre)(xs[:0]).shape == (0, 3)

    @register_batching_rule(torch.ops.test_vmap.centre)
    def batch_centre(op, x):
        rows = x.at(0)
        return layerstack.Batched(rows - rows.mean(1, keepdim=True))

    assert_close(vmap(centre, 1)(xs), loop(centre, xs.T))


def test_a_rule_is_registered_for_an_op_not_a_function():
    with pytest.raises(TypeError, match=r"torch\.ops"):
        register_batching_rule(torch.sin, lambda op, x: x)


BROADCASTS = {
    "row": lambda w, x: w * x[0],
    "kept row": lambda w, x: w * x[:1],
    "expanded row": lambda w, x: w * x[0].expand(3, 4),
    "stack": lambda w, x: x * torch.stack([w, w]),
    "where": lambda w, x: torch.where(w > 0, x[0], w),
    "index": lambda w, x: x[torch.tensor([2, 0])],
    "transposed": lambda w, x: (w.T * x[:, 0]).T,
}


@pytest.mark.parametrize("name", BROADCASTS)
@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("dim", [1, 2])
def test_a_result_is_laid_out_as_in_a_loop_wherever_the_lanes_lie(name, size, dim):
    def f(x):
        y = BROADCASTS[name](w, x)
        y.flatten()[1] = 0  # It reaches `y` only if that is contiguous.
        return y.view(-1)

    w, xs = (
        rand(3, 4),
        rand(size, 3, 4).movedim(0, dim).clone(memory_format=torch.contiguous_format),
    )
    want = loop(f, xs.movedim(dim, 0))
    assert_close((vmap(f, dim)(xs), vmap(f)(xs.movedim(dim, 0))), (want, want))


@pytest.mark.parametrize("spell", [lambda x: f"{x}", lambda x: f"{x:.1f}", "{}".format])
def test_a_number_is_formatted_only_if_the_examples_agree(spell):
    def f(x):
        return x * {"1.0": 10, "2.0": 20}.get(spell(x), 0)

    xs = torch.tensor([1.0, 2.0])
    with pytest.raises(layerstack.DivergenceError, match="!r"):
        vmap(f)(xs)
    assert vmap(f, divergence="split")(xs).tolist() == [10, 40]
    assert vmap(f)(torch.ones(2)).tolist() == [10, 10]
