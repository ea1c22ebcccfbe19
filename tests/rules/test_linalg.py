from functools import partial

import pytest
import torch
from torch import linalg
from torch.testing import assert_close

from layerstack import jvp, vmap
from layerstack.errors import DivergenceError
from tests.rules.looping import ResultLog, check_against_loop, check_rule
from tests.rules.samples import cases, cplx, real

pytestmark = pytest.mark.filterwarnings("ignore:torch.triangular_solve")


def definite(*shape):
    def make():
        x = cplx(*shape)()
        return x @ x.mH + torch.eye(shape[-1])

    return make


def rebuilt_from_svd(x):
    u, s, vh = linalg.svd(x, full_matrices=False)
    return s, u * s @ vh


def rebuilt_from_eigh(x):
    values, vectors = linalg.eigh(x)
    return values, vectors * values @ vectors.mH


@cases(
    {
        "det": (linalg.det, real(3, 3)),
        "slogdet": (linalg.slogdet, cplx(2, 3, 3)),
        "inv": (linalg.inv, cplx(3, 3)),
        "cholesky": (linalg.cholesky, definite(3, 3)),
        "cholesky_inverse": (torch.cholesky_inverse, real(3, 3)),
        "svd": (rebuilt_from_svd, cplx(3, 2)),
        "svdvals": (linalg.svdvals, real(3, 2)),
        "eigh": (rebuilt_from_eigh, definite(3, 3)),
        "eigvalsh": (linalg.eigvalsh, definite(3, 3)),
        "eigvals": (lambda x: linalg.eigvals(x).abs().sort().values, cplx(3, 3)),
        "qr": (linalg.qr, real(3, 2)),
        "qr without q": (partial(linalg.qr, mode="r"), real(3, 2)),
        "lu": (linalg.lu, real(3, 2)),
        "lu_unpack": (lambda x: torch.lu_unpack(*linalg.lu_factor(x), False), real(3, 3)),
        "matrix_exp": (linalg.matrix_exp, real(3, 3)),
        "householder_product": (linalg.householder_product, real(3, 2), real(2)),
        "pinv": (lambda x, tol: linalg.pinv(x, atol=tol.abs()), real(2, 3, 2), real()),
        "cross": (partial(linalg.cross, dim=0), real(3, 2), real(3, 1)),
        "rfft": (partial(torch.fft.rfft, dim=0), real(4, 3)),
        "irfft2": (torch.fft.irfft2, cplx(3, 3)),
        "fftn": (torch.fft.fftn, cplx(2, 3)),
    }
)
def test_factorisation_or_transform(function, makers):
    check_rule(function, makers)


@cases(
    {
        "vector": (linalg.solve, real(3, 3), real(3)),
        "matrix": (linalg.solve, cplx(3, 3), cplx(3, 3)),
        "a vector for each matrix": (linalg.solve, real(3, 3, 3), real(3, 3)),
        "one vector for all matrices": (linalg.solve, real(3, 3, 3), real(3)),
        "one matrix for all sides": (linalg.solve_ex, real(3, 3), real(3, 3, 1)),
        "a matrix that folds into a vector's shape": (linalg.solve, real(3, 3, 3), real(3, 1)),
        "from the right": (partial(linalg.solve, left=False), real(2, 3, 3), real(4, 3)),
        "triangular": (partial(linalg.solve_triangular, upper=True), cplx(3, 3), cplx(2, 3, 2)),
        "triangular_solve": (torch.triangular_solve, real(2, 3, 2), real(3, 3)),
        "cholesky_solve": (torch.cholesky_solve, real(3, 2), real(2, 3, 3)),
        "lu_solve": (
            lambda a, b: linalg.lu_solve(*linalg.lu_factor(a), b),
            real(3, 3),
            real(2, 3, 2),
        ),
        "ldl_solve": (
            lambda a, b: linalg.ldl_solve(*linalg.ldl_factor(a), b),
            *(real(3, 3), real(3, 2)),
        ),
        "ormqr": (partial(torch.ormqr, left=False), real(3, 2), real(2), real(4, 3)),
        "lstsq": (partial(linalg.lstsq, driver="gels"), real(2, 4, 3), real(2, 4, 2)),
    }
)
def test_solver(function, makers):
    check_rule(function, makers)


@pytest.mark.parametrize("driver", ["gelsy", "gelsd"])
def test_lstsq_returns_what_its_driver_computes(driver):
    with torch.device("cpu"):
        check_against_loop(partial(linalg.lstsq, driver=driver), [real(4, 3), real(4)])


def test_lstsq_refuses_when_only_some_lanes_have_residuals():
    with torch.device("cpu"), pytest.raises(DivergenceError):
        matrices = torch.stack([torch.eye(3, 2), torch.zeros(3, 2)])
        vmap(partial(linalg.lstsq, driver="gelsd"))(matrices, torch.ones(2, 3))


def test_stft_and_its_inverse():
    def round_trip(x, window):
        window = window.abs() + 1
        spectrum = torch.stft(x, 8, window=window, return_complex=True)
        return spectrum, torch.istft(spectrum, 8, window=window)

    check_against_loop(round_trip, [real(20), real(8)])


def test_a_shared_matrix_is_factorised_once():
    matrix, sides = torch.randn(4, 4), torch.randn(5, 4)
    with ResultLog() as log:
        vmap(linalg.solve, (None, 0))(matrix, sides)
    (results,) = (x for op, x in log.calls if op is torch.ops.aten._linalg_solve_ex.default)
    assert results[1].shape == (4, 4)


@pytest.mark.parametrize("view", [lambda x: x[::2], lambda x: x.mT], ids=["spaced", "transposed"])
def test_the_derivative_of_det_does_not_depend_on_the_layout_of_the_batch(view):
    xs, tangent = view(real(4, 3, 3)()), real(3, 3)()
    expected = torch.stack([x.det() * (x.inverse() @ tangent).trace() for x in xs])
    assert_close(vmap(lambda x: jvp(linalg.det, (x,), (tangent,))[1])(xs), expected)


def test_a_singular_lane_raises():
    with pytest.raises(linalg.LinAlgError, match="element 1"):
        vmap(linalg.inv)(torch.stack([torch.eye(2), torch.zeros(2, 2)]))


@pytest.mark.parametrize("op", [torch.geqrf, linalg.matrix_exp, linalg.qr, linalg.det])
def test_lanes_of_vectors_are_not_taken_for_a_matrix(op):
    with pytest.raises(RuntimeError, match="2 dim"):
        vmap(op)(torch.randn(3, 3))
