"""Groups accesses whose addresses differ by constants, as unrolled ones do, to test them all at once."""

import math
from collections import defaultdict
from functools import cached_property
from typing import Any, NamedTuple

from .kernel import Access, Kernel, Pattern
from .terms import Symbol, term


class Family(NamedTuple):
    """Accesses that are tested together. In every thread and iteration, `pattern` covers all their bytes."""

    pattern: Pattern
    members: int


def _family(patterns: list[Pattern]) -> Family:
    lowest = min(patterns, key=lambda pattern: pattern.address.const)
    offsets = {pattern.address.const - lowest.address.const for pattern in patterns}
    step = math.gcd(*offsets) or 1
    member = term(Symbol("member", 0, max(offsets) // step))
    guards = tuple(guard for guard in lowest.guards if all(guard in other.guards for other in patterns))
    return Family(Pattern(lowest.address + member * step, lowest.width, guards), len(patterns))


class Families:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    @cached_property
    def _by_access(self) -> dict[Access, Family]:
        alike: dict[Any, list[Access]] = defaultdict(list)
        for access in self._kernel.accesses:
            if access.storage.shared or access.storage.is_global:
                parts = frozenset(access.pattern.address.parts.items())
                alike[access.storage, access.kind, access.pattern.width, parts].append(access)
        found: dict[Access, Family] = {}
        for members in alike.values():
            found |= dict.fromkeys(members, _family([access.pattern for access in members]))
        return found

    def of(self, access: Access) -> Family:
        """The access's family. A derived access, such as one iteration of a loop, is a family of one."""
        return self._by_access.get(access) or Family(access.pattern, 1)
