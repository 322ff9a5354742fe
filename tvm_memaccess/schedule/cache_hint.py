"""`ma.cache_hint`: gives a block's accesses to a buffer a cache policy."""

from tvm import s_tir

from ..core.policy import STREAM, Direction, Policy, require_legal
from ..ir.requests import HintRequest
from .blocks import Block, Subject


def cache_hint(
    sch: s_tir.Schedule, block: Block, buffer: str, policy: Policy, *, direction: Direction | None = None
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
    subject = Subject(sch, block, f"cache_hint on {buffer}")
    requests = []
    if direction not in (None, "load", "store"):
        raise subject.error(f'direction must be "load" or "store", not {direction!r}.')
    ways: tuple[Direction, ...] = ("load", "store") if direction is None else (direction,)
    for way in ways:
        if found := subject.find(buffer, way):
            if found[0].scope() != "global":
                require_legal(STREAM, way, buffer, found[0].scope())
            require_legal(policy, way, buffer)
            requests.append(HintRequest(buffer, way, found[1], policy))
    if not requests:
        raise subject.lacks(f"{direction or 'load or store'} of a buffer of that name")
    subject.record(*requests)
