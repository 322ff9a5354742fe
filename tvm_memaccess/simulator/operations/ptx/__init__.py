"""The instructions of TVM's own table, `T.ptx`. Importing a module registers its own."""

# ruff: noqa: F401
from . import (
    bits,
    bulk_copies,
    comparisons,
    conversions,
    floats,
    integers,
    matrices,
    memory,
    phases,
    warpgroups,
    warps,
)
