"""Results are the same with remapping and without, bit for bit."""

import random
import re

import pytest

from tests.fuzz_remap import judge, on_the_gpu
from tests.support.streams import random_stream

from .support import grid, ptx


def test_drawn_kernels():
    fired = set().union(*(judge(random_stream(random.Random(seed))) for seed in range(40)))
    assert fired >= {"merged", "widened", "joined", "ahead", "kept", "padded"}


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
def test_drawn_kernels_on_the_gpu(seed):
    judge(random_stream(random.Random(seed)), on_the_gpu)


@pytest.mark.parametrize("remap", [True, False])
@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("B[i] = A[i] * A[i] + B[i]", {"fma.rn"}),
        ("B[i] = A[i] * A[0] - B[i] * A[1]", {"fma.rn", "mul"}),
        ("p = A[i] * A[i]\nB[i] = p + B[i]", {"mul", "add.rn"}),
    ],
)
def test_only_a_product_written_inside_a_sum_is_fused(body, wanted, remap):
    """The assembler may fuse a `mul` with an `add` that names no rounding, and with no other."""
    assert set(re.findall(r"\b((?:fma|mul|add|sub)(?:\.rn)?)\.f32", ptx(grid(body), remap=remap))) == wanted
