import copy
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd.functional import hessian as plain_hessian
from torch.testing import assert_close

import layerstack
from layerstack import functional_call, functionalize, grad, hessian, jacrev, jvp, vjp, vmap
from tests.oracles import rand, thread_state


def f(x):
    y = x.sin()
    y[0] *= 2
    return (y * x).sum()


def test_eight_threads_run_different_nestings_at_once():
    at = rand(3)
    _, pull = vjp(grad(f), at)
    curvature, jitted = plain_hessian(f, at), layerstack.jit(lambda v: jvp(grad(f), (at,), (v,))[1])
    # Each is the Hessian at one point, times v.
    products = [
        lambda v: pull(v)[0],
        lambda v: vmap(pull)(v[None])[0][0],
        jitted,
        lambda v: jitted(2 * v) / 2,
        lambda v: hessian(functionalize(f))(at) @ v,
        lambda v: jacrev(jacrev(f))(at) @ v,
        lambda v: grad(lambda x: jvp(f, (x,), (v,))[1])(at),
        lambda v: layerstack.jit(hessian(f))(at) @ v,
    ]
    barrier = threading.Barrier(len(products), timeout=60)

    def work(product, vs):
        before = thread_state()
        barrier.wait()
        results = torch.stack([product(v) for v in vs])
        assert {**thread_state(), "dual level": 0} == {**before, "dual level": 0}
        return results

    vs, interval = rand(len(products), 15, 3), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(len(products)) as pool:
            assert_close(torch.stack(list(pool.map(work, products, vs))), vs @ curvature)
    finally:
        sys.setswitchinterval(interval)


def test_threads_can_call_one_module_with_different_parameters():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(()))

        def forward(self, x):
            time.sleep(0.02)  # Long enough for the other thread to arrive.
            return self.weight**2 * x

    net, x = Scale(), torch.tensor(3.0)
    own = net.weight

    def slope(w):
        return grad(lambda w: functional_call(net, {"weight": w}, x))(w)

    ws = torch.tensor([2.0, 5.0])
    with ThreadPoolExecutor(2) as pool:
        assert_close(torch.stack(list(pool.map(slope, ws))), 6 * ws)
    assert net.weight is own


TRANSFORMS = {
    "grad": grad,
    "jvp": lambda g: lambda x: jvp(g, (x,), (x,)),
    "functionalize": functionalize,
    "vmap": lambda g: lambda x: vmap(g)(x[None]),
}
USES = {
    "arithmetic": lambda t: t + 0,
    "later grad": lambda t: grad(lambda x: (x * t).sum())(rand(3)),
    "later vmap": lambda t: vmap(lambda x: x + 0)(t),
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
    "deepcopy": lambda t: copy.deepcopy(t),
    "tolist": lambda t: torch.tensor(t.tolist(), dtype=torch.float64),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_an_escaped_tensor_is_its_value_or_is_refused(name, use):
    kept, x = [], rand(3)
    TRANSFORMS[name](lambda x: (kept.append(x.sin()), x.sum())[1])(x)
    assert repr(kept[0]).startswith(name)
    if name == "vmap":
        with pytest.raises(layerstack.EscapedTensorError):
            USES[use](kept[0])
    else:
        assert_close(USES[use](kept[0]), x.sin())


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_live_tensor_is_refused_in_another_thread(name, use):
    with ThreadPoolExecutor(1) as pool, pytest.raises(layerstack.EscapedTensorError):
        TRANSFORMS[name](lambda x: pool.submit(USES[use], x.sin()).result().sum())(rand(3))
