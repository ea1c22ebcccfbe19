"""A number that changes gives, at each of its values, what that number gives."""

import pytest
import torch
from torch.testing import assert_close

from layerstack import grad, jit, jvp, set_replay, vmap

pytestmark = pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
SPECIAL = [1.5, 0.0, -0.0, -1.0, 2.0, torch.inf, -torch.inf, torch.nan]
PLACES = {
    "vmap": lambda f, x: vmap(f)(x),
    "grad": lambda f, x: grad(lambda y: f(y).sum())(x),
    "jvp": lambda f, x: jvp(f, (x,), (torch.ones_like(x),)),
}
FLOATS = {
    "a product": (lambda y, c: y * c, [2.5]),
    "a quotient": (lambda y, c: y / c, [2.5]),
    "a bound": (lambda y, c: y.clamp(min=c), [2.0, 1.5]),
    "two bounds": (lambda y, c: y.clamp(c, 3), [2.0]),
    "a power": (lambda y, c: y**c, [0.5, -0.5, 1.5, 1e-46, 257.0]),
    "a factor": (lambda y, c: torch.add(y, y, alpha=c), [70000.0]),
}


def compare(fn, x, numbers):
    def f(x, c):
        try:
            return fn(x, c)
        except (RuntimeError, ValueError):
            return None

    fast = jit(f)
    for c in numbers:
        with set_replay(False):
            want = f(x, c)
        assert_close(fast(x, c), want, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", FLOATS)
def test_a_float_at_special_values(name, place, dtype):
    fn, last = FLOATS[name]
    x = torch.tensor(SPECIAL, dtype=dtype)
    compare(lambda x, c: PLACES[place](lambda y: fn(y, c), x), x, [1.25, 1.75, 2.25, *last])


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.float16, torch.float32])
@pytest.mark.parametrize("write", [lambda y, c: y.__setitem__(0, c), lambda y, c: y.fmod_(c)])
def test_an_int_that_no_longer_fits_raises_where_it_is_used(write, dtype):
    def fn(x, c):
        write(y := vmap(torch.clone)(x), c)
        return y

    compare(fn, torch.ones(2, dtype=dtype), [3, 4, 5, 6, 256, 70000, 2**63])


def test_a_product_with_zero_keeps_its_sign_when_it_is_subtracted():
    fast = jit(vmap(lambda y, w: 1 / (-(y * 0) - w * 0)))
    for _ in range(3):
        result = fast(torch.ones(2), torch.tensor([1.0, -1.0]))
        assert_close(result, torch.tensor([-torch.inf, torch.inf]))
