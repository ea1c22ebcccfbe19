import gc
import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import layerstack as ls
from tests.oracles import loop, plain_grad, rand


@torch.library.custom_op("explained::shift", mutates_args=())
def shift(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def loss(w, x):
    hidden = (w @ x).tanh()
    return hidden.sum()


FIRST_LINE = loss.__code__.co_firstlineno + 1


def per_example(w, xs):
    return ls.vmap(ls.grad(loss), (None, 0))(w, xs)


def test_the_tree_shows_each_layer_with_its_lanes():
    def f(x):
        return x.sin()

    report = ls.explain(ls.vmap(ls.vmap(f)))(torch.zeros(2, 3, 4))
    place = f"test_explain.py:{f.__code__.co_firstlineno + 1}"
    assert str(report).splitlines() == [
        f"{place}  return x.sin()",
        "└─ vmap: aten.sin(f32[<2>, <3>, 4]) -> f32[<2>, <3>, 4]",
        "   └─ vmap: aten.sin(f32[<2>, 3, 4]) -> f32[<2>, 3, 4]",
        "      └─ torch: aten.sin(f32[2, 3, 4]) -> f32[2, 3, 4]",
        "",
        "Largest intermediates",
        f"  96 B  f32[2, 3, 4] from aten.sin at {place}",
    ]


def test_the_kernels_are_those_that_run_without_it():
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            ran.append(str(op).removesuffix(".default"))
            return op(*args, **(kwargs or {}))

    w, xs, ran = rand(4, 3), rand(5, 3), []
    with Log():
        per_example(w, xs)
    plain, ran = ran, []
    with Log():
        report = ls.explain(per_example)(w, xs)
    assert ran == plain
    assert_close(report.result, loop(lambda x: plain_grad(lambda w: loss(w, x), w), xs))


def test_a_backward_op_has_the_line_of_its_forward():
    report = ls.explain(per_example)(rand(4, 3), rand(5, 3))
    (call,) = report.filter(op="tanh_backward", layer="grad").calls
    assert (call.backward_of, call.line.line) == ("aten.tanh", FIRST_LINE)
    assert [each.layer for each in report.filter(op="tanh_backward")] == ["grad", "vmap", "torch"]


def test_filters_combine():
    report = ls.explain(per_example)(rand(4, 3), rand(5, 3))
    forward = report.filter(lambda call: not call.backward_of, line=FIRST_LINE)
    assert [call.op for call in forward.calls] == ["aten.matmul", "aten.tanh"]
    assert str(report.filter(op="convolution")) == "no ops"


def test_the_largest_intermediate_counts_all_lanes():
    largest = ls.explain(per_example)(rand(4, 3), rand(5, 3)).largest(1)[0]
    assert (largest.nbytes, largest.backward_of) == (5 * 4 * 3 * 8, "aten.matmul")
    inside = []
    ls.vmap(lambda x: inside.append(ls.explain(torch.sin)(x)) or x)(rand(5, 3))
    assert inside[0].largest()[0].nbytes == 5 * 3 * 8


def test_loops_are_marked_and_folded():
    with pytest.warns(ls.LoopWarning):
        report = ls.explain(ls.vmap(lambda x: shift(x) + shift(torch.ones(2))))(rand(7, 2))
    (call,) = report.loops()
    assert (call.op, call.looped) == ("explained.shift", 7)
    assert [child.op for child in call.children].count("explained.shift") == 1
    assert "explained.shift, 7 times" in str(report)


def test_html_is_escaped():
    page = ls.explain(ls.vmap(lambda x: x.sin() if "<script>" else x))(rand(2))._repr_html_()
    assert "<details><summary>vmap: aten.sin(f64[&lt;2&gt;])" in page
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


def test_a_report_keeps_no_intermediate():
    def f(x):
        y = x.sin()
        references.append(weakref.ref(y))
        return y.sum()

    references = []
    gc.disable()
    try:
        report = ls.explain(f)(rand(3))
        assert references[0]() is None
    finally:
        gc.enable()
    assert len(report.calls) == 2


def test_every_kind_of_layer_is_named():
    def f(x):
        return x.clone().sin_().sum()

    x = rand(2)
    report = ls.explain(ls.check(ls.jacfwd(ls.laplacian(ls.grad(f)))))(x)
    layers = {"torch", "check", "vmap", "jvp", "laplacian", "functionalize", "grad"}
    assert {call.layer for call in report} == layers
    assert_close(report.result, x.sin().diag())
