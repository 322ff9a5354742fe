"""The calls that the simulator models. Importing a module registers its own."""

# ruff: noqa: F401
from . import (
    atomics,
    barriers,
    bulk,
    grids,
    hinted,
    mathematics,
    mma,
    pairs,
    ptx,
    shuffles,
    special_registers,
    tensor_maps,
    wmma,
)
from .clusters import require_outlived
from .copies import commit_copies, require_sent, wait_code
from .mbarriers import MOST_MBARRIERS, require_landed, why_waiting
from .pointers import index_code
from .wgmma import WgmmaUses
