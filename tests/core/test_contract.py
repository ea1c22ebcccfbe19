"""Every kind of layer, a user's included, keeps the contract of `Handlers`."""

import pytest
import torch
from torch.testing import assert_close

import layerstack as ls
from layerstack.core.stack import run_on
from layerstack.core.wrapper import owns
from layerstack.extend import Paired, Transform, map_leaves, watch
from layerstack.interpreters.autodiff.tracked import autograd_state
from layerstack.interpreters.functionalize.layer import functionalize_state
from layerstack.interpreters.vmap.state import vmap_state
from tests.oracles import DoubledSlope, plain_grad, rand, thread_state
from tests.tracing.counting import pure_jit

aten = torch.ops.aten
onlooker, carrier = Transform("onlooker"), Transform("carrier", payloads=True)


@onlooker.fallback
def pass_on(op, *args, **kwargs):
    return op(*args, **kwargs)


@carrier.fallback
def carry(op, *args, **kwargs):
    args, kwargs = map_leaves(lambda x: x.value if isinstance(x, Paired) else x, (args, kwargs))
    return map_leaves(lambda y: Paired(y, None) if torch.is_tensor(y) else y, op(*args, **kwargs))


def in_a_branch(f, x):
    def choose(x, takes):
        return ls.cond(takes, lambda: f(x), lambda: torch.zeros_like(x))

    return ls.vmap(choose)(torch.stack([x, x]), torch.tensor([True, False]))[0]


# Each gives `f(x)`, computed with a layer of that kind on top.
LAYERS = {
    "vmap": lambda f, x: ls.vmap(f)(torch.stack([x, x]))[0],
    "named vmap": lambda f, x: ls.vmap(f, axis_name="i")(torch.stack([x, x]))[0],
    "grad": lambda f, x: ls.vjp(f, x)[0],
    "jvp": lambda f, x: ls.jvp(f, (x,), (torch.ones_like(x),))[0],
    "functionalize": lambda f, x: ls.functionalize(f)(x),
    "user": lambda f, x: onlooker(f)(x),
    "user with payloads": lambda f, x: carrier(f)(Paired(x, None)).value,
    "watch": lambda f, x: watch(f, lambda step: None)(x),
    "jit": lambda f, x: ls.jit(f, pure=True)(x),
    "branch": in_a_branch,
}
each_layer = pytest.mark.parametrize("through", LAYERS.values(), ids=LAYERS)
pytestmark = pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")


@each_layer
def test_process_does_what_calling_the_op_does(through):
    x = rand(3)
    got = through(lambda x: ls.current_stack()[-1].process(aten.cumsum.default, (x, 0)), x)
    assert_close(got, x.cumsum(0))


@each_layer
def test_send_to_next_takes_the_layers_own_tensors(through):
    def f(x):
        return ls.current_stack()[-1].send_to_next(aten.cumsum.default, (x, 0)) + 0 * x

    x = rand(3)
    assert_close(through(f, x), x.cumsum(0))


@each_layer
def test_unwrap_takes_the_layers_wrapper_off_and_like_puts_one_on(through):
    def f(x):
        layer = ls.current_stack()[-1]
        value = run_on(layer.below, lambda: layer.handlers.unwrap(layer, x))
        assert not owns(layer, value)
        twin = run_on(layer.below, lambda: x.like(value)) if owns(layer, x) else value
        assert owns(layer, twin) == owns(layer, x)
        return twin + 0 * x

    x = rand(3)
    assert_close(through(f, x), x)


@each_layer
def test_python_reads_the_values_that_a_write_left(through):
    def f(x):
        y = x.detach().clone()
        y[1:].mul_(2)
        return x * 0 + x.new_tensor(y.tolist())

    x = rand(3)
    assert_close(through(f, x), x * x.new_tensor([1, 2, 2]))


@each_layer
@pytest.mark.parametrize("outer", [plain_grad, lambda f, x: ls.grad(f)(x)])
def test_a_function_reaches_the_levels_below_with_its_own_backward(through, outer):
    x = rand(3)
    assert_close(outer(lambda x: through(DoubledSlope.apply, x).sum(), x), 2 * x.cos())


@each_layer
@pytest.mark.parametrize("outer", [lambda f: f, pure_jit], ids=["eager", "staged"])
def test_a_construct_takes_the_branch_that_python_would(through, outer):
    run = outer(lambda x: through(lambda x: ls.cond(x.sum() > 0, torch.sin, torch.exp, (x,)), x))
    x = rand(3).abs()
    assert_close([run(x), run(-x)], [x.sin(), (-x).exp()])


@each_layer
def test_the_traits_tell_the_type_of_the_state(through):
    def f(x):
        for layer in ls.current_stack():
            for has_it, state in [
                (layer.traits.has_lanes, vmap_state),
                (layer.traits.has_graph, lambda layer: autograd_state(layer.token)),
                (layer.traits.defers_writes, functionalize_state),
            ]:
                if has_it:
                    assert state(layer) is layer.token.state
                else:
                    with pytest.raises(AssertionError):
                        state(layer)
            assert layer.order == layer.below.order + layer.traits.differentiates
        return x * 1

    through(f, rand(3))


@each_layer
def test_an_exception_comes_out_and_leaves_nothing_seated(through):
    layers, before = [], thread_state()

    def f(x):
        layers.extend(ls.current_stack())
        raise KeyError

    with pytest.raises(KeyError):
        through(f, rand(3))
    assert layers and not any(layer.token.seats for layer in layers)
    assert thread_state() == before
