"""Each operator means what it means in ATen, also at the edges where compilers have gone wrong."""

import inspect
import math
import warnings

import pytest
import torch
from torch.nn import functional as F

import tvm_memaccess as ma

from .support import INF, NAN, agrees, compiled, finished, is_simulated

pytestmark = pytest.mark.anywhere


def arguments_of(function):
    x = torch.randn(4, 6) * 3
    known = {
        "x": x,
        "image": x[None, None],
        "cube": torch.randn(3, 4, 6),
        "nan": x.where(x < 2, NAN),
        "hidden": torch.tensor([[-INF] * 4, [-INF, 1, -INF, 1], [torch.finfo().min] * 4, [1, NAN, 3, NAN]]),
        "n": x.long(),
        "byte": (x * 20).to(torch.int8),
        "flags": (x > 4).to(torch.uint8),
        "kept": x > 0,
        "empty": torch.ones(2, 0, 3),
        "ids": torch.tensor([0, -1, 2]),
    }
    return [known[name].clone() for name in inspect.signature(function).parameters]


def assigned(x, rows, columns, values):
    x = x.clone()
    x[rows[:, None], columns] = values
    return x


SAME = {
    "negative indices": lambda x, ids: (x[-1], x[:, -2], x[ids], x[:, ids], x[ids, ids], x[:, -100:-1:2]),
    "indices apart and together": lambda cube, ids: (cube[ids, :, ids], cube[:, ids[:, None], ids]),
    "stores at negative indices": lambda x, ids: x.index_put((ids, ids * 1), x[0, :3]),
    "stores of broadcast values": lambda x, ids: [assigned(x, ids, ids, v) for v in (x[0, :3], x[:3, :1])],
    "stores under a mask": lambda x, kept: (x.index_put((kept,), x[0, 0]), x.masked_scatter(kept, x * 2)),
    "scatters that reduce": lambda nan, n, byte: [x.scatter_reduce(1, n.abs() % 6, x, how, include_self=False) for x, how in ((nan, "amax"), (n, "prod"), (n, "mean"), (byte, "sum"))],
    "sums of narrow integers": lambda byte, kept: (kept.cumsum(1), byte.cumsum(0), byte.cumprod(1)),
    "integers that wrap": lambda n, byte, flags: ((n.int() * 65536 * 65536).long(), (byte * 9).long(), byte + byte > 0, -flags > 9, ~flags > 254, (n + 2**62) * 8 % 7),
    "integer powers and shifts": lambda n, byte: (2 ** n.abs(), n ** n.abs(), byte << n.abs().to(torch.int8), byte >> 9),
    "scans of nothing and of one element": lambda empty, byte: (empty.cumprod(0), byte[0, 0].cumsum(0), empty.mean(1)),
    "joining with nothing": lambda cube, empty: (torch.cat([cube.new_empty(0), cube], -2), torch.cat([empty, empty], 2), torch.block_diag(cube[0], cube[1, 0])),
    "integers beside floats": lambda n, x: (n < 0.5, n == 0.5, n % 2.5, 2 / (n + 20), n.clamp(-0.5, 2.5), n.exp(), torch.cat([n, x])),
    "quotients": lambda n, x: (n // -2, n.div(2.5, rounding_mode="trunc"), n.div(3, rounding_mode="trunc"), x // 0.7, x / 0, x[0, 0].var()),
    "powers": lambda x, n: (x**3, (n % 9).half() ** 3, n**3, n**3.0, (10.0 ** n.abs().clamp(max=4)).long()),
    "NaN": lambda nan: (nan.relu(), nan.clamp(-1, 1), F.relu6(nan), nan.clamp(2, 1), nan.maximum(-nan.flip(0)), nan == nan, nan * 0),
    "activations": lambda x: (F.selu(x), F.celu(x, 2), (x * 1e-6).expm1() * 1e6, (x / 30).expm1(), (x * 1e-6).log1p() * 1e6),
    "reductions": lambda x, n: ((-n.abs()).any(1), (x > 9).any(), x.amax(1), x.amin((0, 1)), x.logsumexp(0)),
    "the largest of hidden rows": lambda hidden, flags: (hidden.amax(1), hidden.argmax(1), hidden.argmin(1), flags.argmax(1), F.max_pool1d(hidden, 2, return_indices=True)),
    "a NaN among sorted values": lambda nan: (nan.sort(stable=True), nan.median(1).values, nan.nanmedian(0).values, nan.cummax(1)),
    "searches": lambda nan, flags: (torch.bucketize(nan, torch.arange(3.0, device=nan.device)), torch.bucketize(flags * 200, flags.new_tensor([-10, -7, 3], dtype=torch.int8))),
    "resizing": lambda image: [F.interpolate(image, mode=mode, **how) for mode in ("nearest", "bilinear") for how in ({"scale_factor": 1.7}, {"size": (3, 7)})],
    "resizing an infinity": lambda hidden: F.interpolate(hidden[None, 1:2], scale_factor=2, mode="linear"),
    "pools": lambda image: (F.avg_pool2d(image, 2, divisor_override=3), F.avg_pool2d(image, 3, 2, 1, True, False), F.adaptive_max_pool2d(image, (3, 4), True)),
    "sampling": lambda image, cube: [F.grid_sample(image, cube[None, ..., :2], *how, False) for how in (("bilinear", "zeros"), ("bicubic", "reflection"))],
    "a transposed convolution of an infinity": lambda x, cube: F.conv_transpose1d(x.where(x < 3, INF)[None, :3], cube[:, :2, :3], stride=2),
    "padding": lambda image: [F.pad(image, (2, 1, -1, 3), mode) for mode in ("reflect", "replicate")],
    "masks": lambda x: [x.where(test(torch.arange(6, device=x.device) - torch.arange(4, device=x.device)[:, None]), 0) for test in (lambda d: d >= 2, lambda d: d.abs() < 2, lambda d: d != 2)],
    "strides counted from the storage": lambda x: (x * 2)[2:].as_strided((2, 3), (3, 1), 0) + 1,
    "bags of embeddings": lambda x, n: F.embedding_bag(n.abs().flatten() % 4, x, n.new_tensor([0, 0, 5, 9]), padding_idx=1),
    "narrow and wide floats": lambda x: (x.bfloat16().norm(dim=-1), x.bfloat16().isinf(), F.layer_norm(x.double(), [6])),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("name", SAME)
def test_the_results_are_pytorchs(name):
    agrees(
        SAME[name], *arguments_of(SAME[name]), **{} if "narrow and" in name else {"rtol": 1e-5, "atol": 1e-5}
    )


@pytest.mark.parametrize("scale", [30, 1e-4])
def test_a_norm_of_float16_is_summed_in_float32(scale):
    def norms(x):
        return (
            F.normalize(x),
            F.cosine_similarity(x, x.flip(0)),
            torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32),
        )

    agrees(norms, (torch.randn(4, 256) * scale).half(), rtol=1e-2, atol=1e-3)


def test_sums_of_float16_do_not_overflow_before_they_are_scaled():
    def scaled(image, a):
        return F.avg_pool2d(image, 56), torch.addmm(a[:, :16] * 0, a, a.t().contiguous(), alpha=0.125)

    agrees(scaled, torch.full((1, 2, 56, 56), 25.0).half(), torch.full((16, 64), 40.0).half())


def test_variances_are_stable_far_from_zero():
    def norms(x, flat):
        return F.group_norm(x, 2), F.layer_norm(x, [8]), x.var(-1), F.instance_norm(flat)

    x, flat = (
        torch.randn(2, 4, 8, 8) + 3000,
        (torch.rand(1, 32, 1, 1) * 255).expand(1, 32, 24, 24).contiguous(),
    )
    *got, of_flat = compiled(norms)(x, flat)
    torch.testing.assert_close(got, [y.float() for y in norms(x.double(), flat)[:3]], rtol=0, atol=5e-3)
    assert of_flat.abs().max() < 0.05


@pytest.mark.parametrize(
    ("start", "end", "step", "dtype"),
    [(256, 300, 1, torch.bfloat16), (-100, 100, 0.1, torch.float16), (1000, 1001, 0.001, torch.float32)],
)
def test_arange_keeps_its_step(start, end, step, dtype):
    def shifted(x):
        return x + torch.arange(start, end, step, dtype=dtype, device=x.device)

    agrees(shifted, torch.zeros(1, dtype=dtype), rtol=0, atol=4 * end * torch.finfo(dtype).eps)


def test_floored_division_of_floats_is_exact():
    def divided(x, tenths, large, halves):
        return x // 0.1, x // tenths, large % math.tau, large % 6.25, halves % halves.flip(0)

    large = torch.tensor([2e5, 3e6, 1e9, 3.3e10, -7.7e8, 1.2345e12, 5e15])
    agrees(
        divided, torch.arange(1, 41) * 0.5, torch.full((40,), 0.1), large, torch.tensor([60000, 0.5]).half()
    )


def test_whole_logarithms_quotients_and_roots_are_exact():
    def whole(powers, n):
        return powers.log2().floor(), powers.log2().ceil(), n * n / n == n, (n * n).sqrt() == n

    agrees(whole, 2.0 ** torch.arange(-20, 40), torch.arange(1.0, 200))


def test_a_histogram_of_bytes_may_reach_below_zero():
    if is_simulated():
        pytest.skip("PyTorch has no histogram of integers on a CPU")
    agrees(lambda x: x.histc(10, -10, 200), torch.arange(0, 250, 3, dtype=torch.uint8))


def test_subnormal_numbers_are_kept():
    x = torch.tensor([3e38, 1e-38, 1e-42])
    agrees(lambda x: (x.reciprocal() * x, x * 0.25, x[1:].sum()), x, rtol=1e-3, atol=0)


@pytest.mark.parametrize("branch", [lambda x: x.add(x, alpha=3), lambda x: x * x[-1]], ids=["alpha", "index"])
def test_a_branch_of_cond_is_compiled_like_the_rest(branch):
    def chosen(x):
        return torch.cond(x.sum() > 0, branch, torch.sin, (x,))

    run = agrees(chosen, x := torch.arange(1.0, 5))
    torch.testing.assert_close(run(-x), chosen(-x))


def test_an_assert_is_checked_when_the_results_are_only_views():
    def square(x):
        torch._assert_async((x > 0).all().cpu(), "not positive")
        return x.view(2, 2)

    with pytest.raises(RuntimeError, match="not positive"), warnings.catch_warnings():
        warnings.simplefilter("ignore", ma.MemaccessWarning)  # From a GPU, PyTorch makes the copy.
        compiled(square)(-torch.ones(4))


BAD_INDICES = {
    "gather": "x.gather(1, torch.tensor([[0], [-1]], device=x.device) * bad)",
    "scatter": "x.scatter(1, bad.expand(2, 2), x)",
    "one-hot scatter": "x.scatter(1, bad.expand(2, 1), 1.0)",
    "embedding": "torch.nn.functional.embedding(bad, x)",
    "index": "x[-bad]",
    "index_add": "x.index_add(0, -bad // 100, x[:1])",
}
ON_A_GPU = """
import torch
from tvm_memaccess.torch_backend.backend import backend

run = torch.compile(lambda x, bad: {}, backend=backend)
print(run(torch.ones(2, 4, device="cuda"), torch.tensor([100], device="cuda")))
"""


@pytest.mark.parametrize("name", BAD_INDICES)
def test_an_index_out_of_range_is_an_error(name, tmp_path):
    if is_simulated():
        run = compiled(eval(f"lambda x, bad: {BAD_INDICES[name]}"))
        with pytest.raises(IndexError, match="out of range") as caught:
            run(torch.ones(2, 4), torch.tensor([100]))
        assert isinstance(caught.value, RuntimeError) and isinstance(caught.value, ma.MemaccessError)
    else:  # A failed assertion ends all of a process's work on the GPU.
        errors = finished(tmp_path, ON_A_GPU.format(BAD_INDICES[name])).stderr
        assert "index out of range" in errors and "device-side assert" in errors


def test_a_cast_between_integers_wraps_around():
    def function(x, table):
        places = torch.arange(256, device=x.device)
        signed = (places * 70).to(torch.int8)
        unsigned = x.to(torch.uint8)
        return unsigned // 128, table[unsigned.to(torch.int8).long()], table[signed.long()], signed < 0

    agrees(function, torch.arange(256).to(torch.int8), torch.randn(256))
