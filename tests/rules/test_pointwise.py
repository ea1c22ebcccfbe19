import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from layerstack import hessian, jacfwd, jacrev, vmap
from tests.rules.looping import check_refused_like_one_example, check_rule
from tests.rules.samples import cases, ints, mask, real

aten = torch.ops.aten
MASK = mask(3)


@cases(
    broadcast=(torch.sub, (3, 1), (2, 1, 3)),
    scalar_lanes=(torch.mul, (), (3, 3)),
    where=(torch.where, MASK, (), (2, 3)),
    where_scalar_condition=(torch.where, mask(), real(3, dtype=torch.float32), ()),
    clamp_without_min=(lambda x, high: x.clamp(max=high), (3,), (2, 1)),
    lerp_scalar_weight=(torch.lerp, real(3, dtype=torch.float32), real(3, dtype=torch.float32), ()),
    two_results=(torch.frexp, (3,)),
    polar=(torch.polar, (3,), (2, 1)),
    floor_divide=(torch.floor_divide, (3,), ()),
    hardswish=(F.hardswish, (3,)),
    hardtanh_backward=(lambda g, x: aten.hardtanh_backward(g, x, -1, 1), (3,), (3,)),
    prelu=(F.prelu, (2, 3, 2), (3,)),
    log_sigmoid=(F.logsigmoid, (3,)),
    masked_fill=(torch.masked_fill, real(2, 3, dtype=torch.float32), MASK, ()),
    fill=(aten.fill.Tensor, real(3, dtype=torch.float32), ()),
    copy=(aten.copy.default, real(2, 3, dtype=torch.float32), (3,)),
)
def test_vmap_equals_the_loop(function, makers):
    check_rule(function, makers)


@cases(
    add=(torch.Tensor.add_, (3, 3), (3,)),
    add_wider_scalar=(torch.Tensor.add_, real(dtype=torch.float32), ()),
    compare=(torch.Tensor.lt_, (3,), ()),
    copy=(torch.Tensor.copy_, ints(0, 5, 3, 3, dtype=torch.int32), ()),
    fill=(torch.Tensor.fill_, (3,), ints(0, 5)),
    zero=(torch.Tensor.zero_, (3,)),
    masked_fill=(torch.Tensor.masked_fill_, (3, 3), MASK, ()),
    masked_fill_number=(lambda x, mask: x.masked_fill_(mask, 2), (3, 3), MASK),
)
def test_in_place_ops_write_what_the_loop_writes(function, makers):
    check_rule(function, makers, writes_first=True)


@pytest.mark.parametrize("op", [torch.div, torch.floor_divide, torch.complex, aten.gelu_backward])
def test_lanes_between_the_elements_do_not_reorder_the_dims_of_a_result(op):
    check_rule(lambda x, y: op(x, y).view(-1), [real(3, 4), real(4)])


DTYPES = (torch.bool, torch.uint8, torch.int64, torch.float32, torch.float64, torch.complex128)


@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize("other_dim", [0, None])
def test_scalar_lanes_promote_as_scalar_tensors_do(shape, other_dim):
    for first, second in itertools.product(DTYPES, repeat=2):
        xs = torch.arange(3).to(first)
        other = torch.full(shape, 3).to(second)
        others = other if other_dim is None else other.expand(3, *shape)
        expected = torch.stack([x * other for x in xs])
        assert_close(vmap(torch.mul, (0, other_dim))(xs, others), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "op", [torch.mul, torch.div, torch.floor_divide, torch.Tensor.mul_, torch.Tensor.div_]
)
def test_a_scalar_factor_is_not_rounded_to_low_precision(op, dtype):
    xs = torch.linspace(0.1, 0.5, 40, device="cpu").view(2, 20).to(dtype)
    scales = torch.tensor([70001.3, 1.2345], device="cpu")
    expected = torch.stack([op(x.clone(), scale) for x, scale in zip(xs, scales, strict=True)])
    assert_close(vmap(op)(xs, scales), expected, rtol=0, atol=0)


@pytest.mark.parametrize("op", [torch.div, torch.atan2, torch.xlogy, torch.add, torch.lt])
def test_a_scalar_integer_wraps_around_only_where_it_would_in_a_loop(op):
    images = torch.tensor([[200, 100, 7], [255, 255, 1]], dtype=torch.uint8)
    expected = torch.stack([op(image, image.sum()) for image in images])
    assert_close(vmap(lambda image: op(image, image.sum()))(images), expected)


def test_scalar_lanes_on_the_cpu_meet_a_tensor_on_another_device():
    other = torch.ones(2, device="meta")
    result = vmap(lambda x: x * other)(torch.ones(3, device="cpu"))
    assert (result.shape, result.device) == ((3, 2), other.device)


def test_a_sparse_constant_is_an_operand():
    xs, dense = torch.randn(3, 2, 2), torch.eye(2)
    sparse = dense.to_sparse()
    assert_close(vmap(lambda x: x + sparse)(xs), xs + dense)


@cases(
    target_would_grow=(lambda x: x.add_(torch.ones(2, 3)), (3,)),
    copy_would_grow=(lambda x: x.copy_(torch.ones(2, 3)), (3,)),
    fill_with_vector=(torch.Tensor.fill_, (2,), (2,)),
    masked_fill_with_vector=(torch.masked_fill, (3,), MASK, (3,)),
)
def test_what_one_example_cannot_do_is_refused(function, makers):
    check_refused_like_one_example(function, makers)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_gelu_backward_with_a_shared_input_and_mapped_cotangents(dtype):
    x, plain = torch.randn(5, dtype=dtype), torch.autograd.functional
    tolerance = {"atol": 8 * torch.finfo(dtype).eps, "rtol": 8 * torch.finfo(dtype).eps}

    def energy(x):
        return F.gelu(x).square().sum()

    assert_close(jacrev(F.gelu)(x), plain.jacobian(F.gelu, x), **tolerance)
    assert_close(jacfwd(F.gelu)(x), plain.jacobian(F.gelu, x), **tolerance)
    assert_close(hessian(energy)(x), plain.hessian(energy, x), **tolerance)


def test_rrelu_backward_in_evaluation_keeps_the_lanes_of_its_unused_noise():
    def backward(grad, x, noise):
        return aten.rrelu_with_noise_backward(grad, x, noise, 0.1, 0.3, False, False)

    check_rule(backward, [real(2, 4)] * 3)
