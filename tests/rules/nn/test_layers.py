"""The laws that hold for every layer."""

import pytest

from tests.oracles import OpLog
from tests.rules.nn.lanes import as_tuple, mapped, our_vjp
from tests.rules.nn.layers import LAYERS

pytestmark = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


def test_vmap_equals_the_loop(layer):
    layer.check_vmap()


def test_nested_vmap_equals_nested_loops(layer):
    layer.check_nested_vmap()


def test_vmap_of_vjp_equals_the_loop_of_autograd(layer):
    layer.check_vmap_of_vjp()


def test_vjp_of_vmap_equals_autograd_of_the_loop(layer):
    layer.check_vjp_of_vmap()


def with_gradients(layer):
    def run(*args):
        fn, primals = layer.smooth(layer.fn, args)
        outputs = fn(*primals)
        return *outputs, *our_vjp(fn, primals, outputs)

    return run


def test_an_empty_batch_keeps_the_shapes(layer):
    in_dims = (0,) * len(layer.makers)
    example = layer.draw((None,) * len(in_dims))
    fn, primals = layer.smooth(layer.fn, example)
    results = mapped(with_gradients(layer), in_dims)(*(x[None][:0] for x in example))
    assert [y.shape for y in results] == [
        (0, *y.shape) for y in (*as_tuple(fn(*primals)), *primals)
    ]


def test_the_number_of_ops_does_not_grow_with_the_batch(layer):
    in_dims, counts = (0,) * len(layer.makers), []
    for size in (2, 5):
        args = layer.draw(in_dims, size)
        with OpLog() as counter:
            mapped(with_gradients(layer), in_dims)(*args)
        counts.append(len(counter.ops))
    assert counts[0] == counts[1] > 0
