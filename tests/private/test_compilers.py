import torch

from layerstack.private.compilers import _tanh


def test_the_quick_tanh_keeps_its_digits():
    sizes = torch.cat([10 ** torch.arange(-300, 400).double(), torch.linspace(0, 2, 5000)])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.nan])])
    torch.testing.assert_close(_tanh(x), x.tanh(), rtol=1e-15, atol=0, equal_nan=True)
    assert torch.equal(_tanh(x)[:-1].signbit(), x[:-1].signbit())
