"""Groups accesses whose addresses differ by constants, as unrolled ones do, to test them all at once."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

from .kernel import Access, Kernel, Pattern
from .terms import Symbol, term


class Family(NamedTuple):
    """Accesses that are tested together. In every thread and iteration, `pattern` covers all their bytes."""

    pattern: Pattern
    members: int


def _covering(patterns: list[Pattern]) -> Pattern:
    """One pattern that covers patterns whose addresses differ by constants."""
    lowest = min(patterns, key=lambda pattern: pattern.address.const)
    offsets = {pattern.address.const - lowest.address.const for pattern in patterns}
    step = math.gcd(*offsets) or 1
    member = term(Symbol("member", 0, max(offsets) // step))
    guards = tuple(guard for guard in lowest.guards if all(guard in other.guards for other in patterns))
    return Pattern(lowest.address + member * step, lowest.width, guards)


def find_families(kernel: Kernel) -> dict[Access, Family]:
    alike: dict[Any, list[Access]] = defaultdict(list)
    for access in kernel.accesses:
        if access.storage.shared or access.storage.is_global:
            parts = frozenset(access.pattern.address.parts.items())
            alike[access.storage, access.kind, access.pattern.width, parts].append(access)
    found: dict[Access, Family] = {}
    for members in alike.values():
        found |= dict.fromkeys(members, Family(_covering([a.pattern for a in members]), len(members)))
    return found
