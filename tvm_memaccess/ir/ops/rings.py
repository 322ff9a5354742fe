"""Rings, roles and tensor copies as a kernel states them. `passes/sync/rings` proves and lowers them."""

from ...core.arch import Feature
from .definition import cache_policy, count, define, expression, one_of

# Its further operands point at the starts of its tiles. Each tile is declared with the size of one stage.
RING = define(
    "ring",
    operands={"stages": count, "cluster": count},
    is_variadic=True,
    touches=None,
    needs=Feature.BULK_COPY,
    in_scripts=True,
)
# A ring is named by its first tile. "release" gives back all stages in use but the newest `keep`.
RING_STEP = define(
    "ring_step",
    operands={"ring": expression, "step": one_of("fill", "commit", "use", "release"), "keep": count},
    touches=None,
    in_scripts=True,
)
# The condition of a branch that `warps` warps take, from warp `first` on. With `registers` above 0, each of
# their threads has that many.
ROLE = define(
    "role",
    operands={"first": count, "warps": count, "registers": count},
    touches=None,
    result=lambda _: "bool",
    needs=Feature.BULK_COPY,
    in_scripts=True,
)
# The condition of a branch for one more warp than the block has. The block's own warps take the other arm.
EXTRA_WARP = define("extra_warp", operands={}, touches=None, result=lambda _: "bool")
# Copies a box of the array at `source`, with zeros where it overhangs. Four more operands follow for each
# axis, innermost first: its size, its stride in elements, the box's size and the box's start.
# `swizzle` is the bytes of a swizzled line, or 0. A `multicast` goes to every block of the ring's cluster.
TENSOR_COPY = define(
    "tensor_copy",
    operands={
        "to": expression,
        "source": expression,
        "policy": cache_policy,
        "swizzle": one_of(0, 32, 64, 128),
        "multicast": one_of(0, 1),
    },
    is_variadic=True,
    touches=None,
    needs=Feature.BULK_COPY,
    in_scripts=True,
)
