"""What we import from torch means what it does in torch. TVM's importer alone gets each of these wrong."""

import inspect

import pytest
import torch
import tvm
from torch.nn import functional as F

import tvm_memaccess as ma
from tests.support.hopper import kernels_of
from tvm_memaccess.runtime import gpu
from tvm_memaccess.torch_backend.backend import _as_tvm

SEEDED = torch.Generator().manual_seed(0)
X = torch.randn(4, 6, generator=SEEDED) * 3
ARGUMENTS = {
    "x": X,
    "image": X[None, None],
    "cube": torch.randn(3, 4, 6, generator=SEEDED),
    "nan": X.where(X < 2, torch.nan),
    "n": X.long(),
    "byte": (X * 20).to(torch.int8),
    "kept": X > 0,
    "empty": torch.ones(2, 0, 3),
    "ids": torch.tensor([0, -1, 2]),
}
SAME = {
    "negative indices": lambda x, ids: (x[-1], x[:, -2], x[ids], x[:, ids], x[ids, ids], x[:, -100:-1:2]),
    "indices apart and together": lambda cube, ids: (cube[ids, :, ids], cube[:, ids[:, None], ids]),
    "stores at negative indices": lambda x, ids: (x.index_put((ids, ids * 1), x[0, :3]),),
    "sums of narrow integers": lambda byte, kept: (kept.cumsum(1), byte.cumsum(0), byte.cumprod(1)),
    "scans of nothing and of one element": lambda empty, byte: (empty.cumprod(0), byte[0, 0].cumsum(0)),
    "joining with nothing": lambda cube, empty: (torch.cat([torch.tensor([]), cube], -2), torch.cat([empty, empty], 2)),
    "integers beside floats": lambda n, x: (n < 0.5, n == 0.5, n % 2.5, 2 / (n + 20), n.clamp(-0.5, 2.5), n.exp(), torch.cat([n, x])),
    "quotients": lambda n, x: (n // -2, n.div(2.5, rounding_mode="trunc"), n.div(3, rounding_mode="trunc"), x // 0.7),
    "cubes": lambda x, n: (x**3, x.half() ** 3, n**3, n**3.0),
    "NaN": lambda nan: (nan.relu(), nan.clamp(-1, 1), F.relu6(nan), nan.clamp(2, 1)),
    "activations": lambda x: (F.selu(x), F.celu(x, 2), (x * 1e-6).expm1() * 1e6, (x / 30).expm1(), (x * 1e-6).log1p() * 1e6),
    "reductions": lambda x, n: ((-n.abs()).any(1), (x > 9).any(), x.amax(1), x.amin((0, 1)), x.logsumexp(0)),
    "resizing": lambda image: tuple(F.interpolate(image, mode=mode, **how) for mode in ("nearest", "bilinear") for how in ({"scale_factor": 1.7}, {"size": (3, 7)}, {"scale_factor": 2})),
    "masks": lambda x: tuple(x.where(test(torch.arange(6) - torch.arange(4)[:, None]), 0) for test in (lambda d: d >= 2, lambda d: d.abs() < 2, lambda d: d != 2)),
}  # fmt: skip
DECLINED = {
    "a divisor of its own": lambda image: F.avg_pool2d(image, 2, divisor_override=3),
    "the indices are used": lambda image: F.max_pool2d(image, 2, return_indices=True),
    "antialiasing": lambda image: F.interpolate(image, (3, 5), mode="bilinear", antialias=True),
    "in place": lambda x: x.add_(1),
    "on a view": lambda x: x.t().as_strided((6, 4), (4, 1)),
}


def arguments_of(function):
    return [ARGUMENTS[name].clone() for name in inspect.signature(function).parameters]


@pytest.mark.parametrize("name", SAME)
def test_the_results_are_torchs(name):
    args = arguments_of(function := SAME[name])
    main = tvm.relax.VirtualMachine(tvm.compile(ma.from_torch(function, *args), "llvm"), tvm.cpu())["main"]
    results, wanted = main(*map(_as_tvm, args)), function(*args)
    got = tuple(map(torch.from_dlpack, results if wanted[1:] else [results]))
    torch.testing.assert_close(got, wanted, rtol=1e-5, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("cause", DECLINED)
def test_what_would_be_wrong_raises(cause):
    with pytest.raises(ma.MemaccessError, match=cause):
        ma.from_torch(DECLINED[cause], *arguments_of(DECLINED[cause]))


def test_a_batch_norm_in_training_mode_raises():
    with pytest.raises(ma.MemaccessError, match=r"running_mean in place.*eval"):
        ma.from_torch(torch.nn.BatchNorm1d(6), X)


def test_attention_skips_the_tiles_of_a_mask_that_is_computed_from_positions():
    def attend(q):
        places = torch.arange(72)
        sequence = (places.diff(prepend=places[:1] - 1) != 1).cumsum(0)
        return F.scaled_dot_product_attention(
            q, q, q, (places[None] <= places[:, None]) & (sequence[None] == sequence[:, None])
        )

    (source,) = kernels_of(ma.from_torch(attend, torch.randn(1, 2, 72, 32).half())).values()
    assert "ma_wgmma_m64" in source and "steps" in source


@pytest.mark.gpu
def test_a_model_may_be_on_the_gpu():
    model, x = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.BatchNorm1d(8)).eval().cuda(), X.cuda()
    executable = ma.compile(ma.from_torch(model, x), {"kind": "cuda", "arch": gpu.architecture()})
    result = tvm.relax.VirtualMachine(executable, tvm.cuda())["main"](tvm.runtime.from_dlpack(x))
    torch.testing.assert_close(torch.from_dlpack(result), model(x))
