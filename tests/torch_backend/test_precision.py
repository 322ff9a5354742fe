"""The back end uses TF32 where PyTorch's flags allow it."""

import pytest
import torch
from torch.nn import functional as F

from tvm_memaccess.torch_backend import compiling

from .support import compiled


def both(x, w, m):
    return F.conv2d(x, w), m @ m


def inputs():
    return torch.randn(2, 32, 8, 8), torch.randn(32, 32, 1, 1), torch.randn(64, 64)


def are_rounded(run, args):
    exact = both(*(x.double() for x in args))
    errors = [float((got - wanted).abs().max()) for got, wanted in zip(run(*args), exact, strict=True)]
    assert max(errors) < 0.05
    return [error > 1e-4 for error in errors]


@pytest.fixture
def high():
    """Sets PyTorch's flag for matmuls."""
    yield lambda: torch.set_float32_matmul_precision("high")
    torch.set_float32_matmul_precision("highest")


@pytest.mark.gpu
def test_each_flag_governs_its_operators_and_may_change(high):
    run, args = compiled(both), inputs()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert are_rounded(run, args) == [True, False]
    assert are_rounded(run, args) == [False, False]
    high()
    assert are_rounded(run, args) == [False, True]


@pytest.mark.anywhere
@pytest.mark.parametrize("tf32", [False, True])
def test_the_option_overrides_the_flags(high, tf32):
    high()
    assert are_rounded(compiled(both, options={"tf32": tf32}), inputs()) == [tf32, tf32]


def test_a_change_of_cudnns_flag_compiles_again(monkeypatch):
    asked = []

    def library(mod, device, settings, real=compiling._library):
        asked.append(settings.tf32)
        return real(mod, device, settings)

    monkeypatch.setattr(compiling, "_library", library)
    run, args = compiled(both), inputs()
    for allowed in True, True, False, True:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
            assert are_rounded(run, args) == [False, False]  # PyTorch has no TF32 on a CPU.
    assert asked == [("convolutions",), ()]
