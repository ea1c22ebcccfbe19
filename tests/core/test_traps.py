"""Ways in which a stack built on dispatch modes goes wrong, most of them silently."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd.functional import hessian as plain_hessian
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import layerstack
from layerstack import functionalize, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from layerstack.core.ops import op_of
from layerstack.rules.plans import plan_for
from tests.oracles import DoubledSlope, OpLog, loop, plain_grad, rand, thread_state


def test_a_saved_output_keeps_its_place_in_the_levels_below():
    x = rand()
    assert_close(grad(grad(torch.exp))(x), x.exp())


def test_data_detaches_from_every_level():
    x = rand()
    assert_close(grad(grad(lambda x: x * x * x.data))(x), 2 * x)


@pytest.mark.parametrize("change", ["squeeze_(0)", "t_()", "unsqueeze_(1)", "transpose_(0, 1)"])
def test_an_in_place_view_op_changes_the_wrappers_shape(change):
    def f(x):
        y = x.sin()
        eval(f"y.{change}")
        return y * len(y)

    xs = rand(4, 1, 3)
    assert_close(vmap(f)(xs), loop(f, xs))
    assert_close(grad(lambda x: f(x).sum())(xs[0]), plain_grad(lambda x: f(x).sum(), xs[0]))
    assert_close(jvp(f, (xs[0],), (xs[1],))[0], f(xs[0]))


@torch.library.custom_op("traps::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_autograd(
    lambda ctx, g: 3 * g * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_lower_levels_record_a_custom_op():
    x = rand()
    assert_close(grad(grad(lambda x: cube(x) * x))(x), 12 * x**2)


def test_every_level_uses_the_backward_of_a_function():
    xs = rand(3)
    assert_close(grad(lambda xs: vmap(DoubledSlope.apply)(xs).sum())(xs), 2 * xs.cos())

    def f(x):
        return DoubledSlope.apply(x) ** 2

    assert_close(grad(grad(f))(xs[0]), plain_hessian(f, xs[0]))


def test_a_pack_hook_does_not_cut_the_levels_below():
    x = rand()
    second = grad(grad(lambda x: checkpoint(torch.exp, x * 2, use_reentrant=False)))(x)
    assert_close(second, 4 * (2 * x).exp())


def test_raw_reads_give_the_real_value():
    x = rand(3)

    def f(t):
        constant = t.detach()
        assert constant.tolist() == x.tolist()
        assert constant.data_ptr() == x.data_ptr()
        assert_close(torch.from_dlpack(constant), constant)
        assert constant.cpu().numpy().tolist() == x.tolist()
        assert f"{x[0].item():.4f}"[:5] in repr(t)
        return t.sum()

    grad(f)(x)


def test_a_raw_read_of_differing_lanes_is_refused():
    for read in (torch.Tensor.tolist, torch.Tensor.data_ptr, torch.from_dlpack):
        with pytest.raises(layerstack.DivergenceError):
            vmap(read)(rand(2, 3))


def test_wrappers_mirror_the_conjugate_and_negative_bits():
    zs = torch.randn(4, 3, dtype=torch.complex128)

    def f(z):
        assert z.conj().is_conj()
        return (z.conj().imag * z.conj().real)[1:].sum()

    assert_close(vmap(grad(f))(zs), loop(lambda z: plain_grad(f, z), zs))


@pytest.mark.parametrize("transform", [grad, jacfwd])
@pytest.mark.parametrize(
    "write",
    [
        lambda c, x: c.add_(x),
        lambda c, x: c[0].copy_(x[0]),
        lambda c, x: c.detach().copy_(x),
        lambda c, x: torch.mul(x, 2, out=c),
        lambda c, x: torch._foreach_add_([c], [x]),
    ],
)
def test_a_tracked_write_into_a_captured_tensor_is_refused(transform, write):
    captured = torch.zeros(3, dtype=torch.float64)
    with pytest.raises(layerstack.CapturedWriteError, match="derivative would be lost"):
        transform(lambda x: (write(captured, x), x.sum())[1])(rand(3))
    assert not captured.any()


def test_an_untracked_write_into_a_captured_tensor_happens():
    total, x = torch.zeros(3, dtype=torch.float64), rand(3)
    assert_close(grad(lambda x: (total.add_(x.detach()) * x).sum())(x), x)
    assert_close(total, x)


def test_no_dense_view_op_reaches_the_loop():
    special = ("nested", "sparse", "indices", "values", "test_", "coalesce", "mkldnn")
    looped = []
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and not any(word in name for word in special):
            packet, _, overload = name[6:].partition(".")
            op = op_of(getattr(getattr(torch.ops.aten, packet), overload or "default"))
            if op.is_view and plan_for(op)[0].kind == "loop":
                looped.append(name)
    assert looped == []


def test_an_inner_autocast_switch_is_honoured():
    layer, xs = nn.Linear(4, 3), torch.randn(5, 2, 4)

    def f(x):
        with torch.autocast(x.device.type, enabled=False):
            full = layer(x)
        return full, layer(x), torch.einsum("ij,kj->ik", x, x)

    with torch.autocast(xs.device.type, dtype=torch.bfloat16):
        assert_close(vmap(f)(xs), loop(f, xs))


def test_a_change_to_a_saved_captured_tensor_is_noticed():
    c = rand(3)

    def f(x):
        y = (x * c).sum()
        c.mul_(2)
        return y

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        grad(f)(rand(3))


@pytest.mark.parametrize("changed", ["primal", "captured", "output"])
def test_a_change_between_vjp_and_its_closure_is_noticed(changed):
    x, c = rand(3), rand(3)
    y, pull = vjp(lambda x: (x.sin() * c).exp(), x)
    {"primal": x, "captured": c, "output": y}[changed].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pull(rand(3))


def test_low_order_formulas_are_not_used_at_higher_order():
    x, c = rand(4), rand(4)

    def by_hand(x):
        return (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt() @ c

    fused = jacfwd(jacfwd(lambda x: nn.functional.layer_norm(x, (4,)) @ c))(x)
    assert_close(fused, plain_hessian(by_hand, x))


def test_forward_mode_copes_with_numbers_and_odd_layouts():
    x, v = rand(3, 4)[1:, ::2], rand(2, 2)
    assert_close(jvp(lambda a: 1 - a * 2 / 3, (x,), (v,))[1], -v * 2 / 3)
    assert_close(vmap(lambda v: jvp(torch.sin, (x,), (v,))[1])(v[None]), (x.cos() * v)[None])


def test_a_tensor_passed_by_keyword_is_seen():
    def f(weight):
        return torch.histogram(c, 3, weight=weight)[0]

    c, weights = rand(5).cpu(), rand(2, 5).cpu()
    assert_close(vmap(f)(weights), loop(f, weights))


def test_a_users_mode_may_lie_between_two_transforms():
    x, log = rand(), OpLog()

    def outer(x):
        with log:
            return grad(torch.sin)(x) * x

    assert_close(grad(outer)(x), x.cos() - x * x.sin())
    assert {"sin", "cos", "mul"} <= set(log.names)


def test_inference_mode_outside_does_not_zero_the_derivative():
    x = rand(3)
    with torch.inference_mode():
        y = x * 1
        assert_close(jvp(torch.sin, (y,), (y,))[1], x.cos() * x)
        assert_close(vmap(grad(lambda t: t[None].sin()[0]))(y), x.cos())
        assert_close(hessian(lambda t: t.sin().sum())(y), -x.sin().diag())


def test_an_interrupt_leaves_no_state_behind():
    def f(x):
        torch.set_grad_enabled(False)
        OpLog().__enter__()
        raise KeyboardInterrupt

    before = thread_state()
    with pytest.raises(KeyboardInterrupt):
        vmap(hessian(functionalize(f)))(rand(2, 3))
    assert thread_state() == before


def test_make_fx_works_around_a_transform_and_is_refused_inside_one():
    xs = rand(4, 3)
    graph = make_fx(vmap(grad(lambda x: x.sin().sum())))(rand(4, 3))
    assert_close(graph(xs), xs.cos())
    with pytest.raises(layerstack.UnsupportedError, match="make_fx"):
        grad(lambda x: make_fx(lambda t: t.sin())(x)(x).sum())(rand(3))


def test_torch_func_works_inside_a_transform_and_around_one():
    xs = rand(4, 3)
    assert_close(grad(lambda xs: torch.vmap(torch.sin)(xs).sum())(xs), xs.cos())
    assert_close(vmap(torch.func.grad(lambda x: x.sin().sum()))(xs), xs.cos())
    assert_close(torch.vmap(grad(lambda x: x.sin().sum()))(xs), xs.cos())


def test_two_threads_share_the_forward_level():
    x, barrier = rand(3), threading.Barrier(2, timeout=30)

    def f(t):
        y = t.sin()
        barrier.wait()
        return y * t

    with ThreadPoolExecutor(2) as pool:
        for _, slope in pool.map(lambda _: jvp(f, (x,), (x,)), range(2)):
            assert_close(slope, (x.cos() * x + x.sin()) * x)


@pytest.mark.parametrize("transform", [grad, jacrev, hessian, functionalize, vmap])
def test_no_activation_waits_for_the_collector(transform):
    references, c = [], rand(3)

    def f(x):
        y = torch.zeros(3, dtype=x.dtype)
        y[1:] += (x * c).exp()[:2]
        references.append(weakref.ref(layerstack.debug_unwrap(y * y)))
        references.append(weakref.ref(layerstack.debug_unwrap(y)))
        return (y * y).sum()

    gc.collect()
    gc.disable()
    try:
        transform(f)(rand(3))
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
