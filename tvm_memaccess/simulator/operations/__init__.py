"""The calls that the simulator models. Importing a module registers its own."""

from . import atomics, barriers, bulk, hinted, mathematics, mma, ptx, shuffles, wmma  # noqa: F401
from .clusters import require_outlived
from .copies import commit_copies, wait_code
from .pointers import index_code

__all__ = ["commit_copies", "index_code", "require_outlived", "wait_code"]
