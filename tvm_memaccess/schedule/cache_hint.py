"""`ma.cache_hint`."""

from __future__ import annotations

from typing import Any

import tvm_ffi
from tvm import ir, s_tir

from ..errors import MemaccessError
from ..intrinsics.requests import HintRequest, annotation_for
from ..intrinsics.script import require_global
from ..policy import Direction, Policy, require_legal


def cache_hint(
    sch: s_tir.Schedule, block: Any, buffer: str, policy: Policy, *, direction: Direction | None = None
) -> None:
    """Give a block's accesses to a global buffer a cache policy.

    If no other block accesses the buffer in that direction, the hint follows the access through later
    primitives such as `cache_read` and `compute_inline`. Otherwise it stays with this block, and
    compilation raises if the block has lost the access. It takes effect only under
    `tir_pipeline="memaccess"` or `ma.compile`.

    Args:
        block: A block of the schedule, or its name.
        buffer: The name of a global buffer that the block reads or writes.
        direction: "load" or "store". By default, every direction in which the block accesses it.
    """
    if direction not in (None, "load", "store"):
        raise MemaccessError(
            f'cache_hint on {buffer}: direction must be "load" or "store", not {direction!r}.'
        )
    if sch.func_working_on is None:
        raise MemaccessError(
            f"cache_hint on {buffer}: the schedule has several functions. Call sch.work_on first."
        )
    root = getattr(sch.mod[sch.func_working_on].body, "block", None)
    if root is None:
        raise MemaccessError(
            f"cache_hint on {buffer}: the function has no blocks. Use ma.load or ma.store in it."
        )
    blocks = _blocks_in(root)
    name = block if isinstance(block, str) else sch.get(block).name_hint
    chosen = [found for found in blocks if found.name_hint == name]
    if len(chosen) != 1:
        names = ", ".join(found.name_hint for found in blocks)
        raise MemaccessError(
            f"cache_hint on {buffer}: exactly one block must be named {name!r}; there are {names}."
        )
    within = _blocks_in(chosen[0])
    leaves = [found for found in blocks if len(_blocks_in(found)) == 1]

    requests = []
    for way in ("load", "store") if direction is None else (direction,):
        users = [(leaf, b) for leaf in leaves for b in _buffers(leaf, way) if b.name == buffer]
        inside = [any(leaf.same_as(own) for own in within) for leaf, _ in users]
        if not any(inside):
            continue
        if len({b for _, b in users}) > 1:
            raise MemaccessError(f"cache_hint on {buffer}: several buffers have that name. Rename one.")
        require_global(users[0][1], way)
        require_legal(policy, way, buffer)
        requests.append(HintRequest(buffer, way, None if all(inside) else name, policy))
    if not requests:
        known = {
            way: sorted({b.name for own in within for b in _buffers(own, way)}) for way in ("load", "store")
        }
        raise MemaccessError(
            f"cache_hint on {buffer}: block {name} has no {direction or 'load or store'} of a buffer of that "
            f"name. It loads {known['load']} and stores {known['store']}."
        )
    handle = sch.get_sblock(root.name_hint)
    for request in requests:
        sch.annotate(handle, *annotation_for(request, sch.get(handle).annotations))


def _blocks_in(block: s_tir.SBlock) -> list[s_tir.SBlock]:
    found: list[s_tir.SBlock] = []
    tvm_ffi.structural_walk(block, (s_tir.SBlock, found.append), order="pre")
    return found


def _buffers(block: s_tir.SBlock, direction: str) -> list[ir.Var]:
    return [region.source for region in (block.reads if direction == "load" else block.writes)]
