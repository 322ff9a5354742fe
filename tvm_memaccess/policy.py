"""Cache policies as values, and which architecture allows what."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Literal

from .errors import MemaccessError

Direction = Literal["load", "store"]

_FORMAT = "v1"
_BOTH = ("load", "store")

# (field, value) -> (the first architecture that has it, the accesses that take it)
_LEGAL: dict[tuple[str, str | int], tuple[int, tuple[str, ...]]] = {
    ("cache", "ca"): (0, ("load",)),
    ("cache", "cg"): (0, _BOTH),
    ("cache", "cs"): (0, _BOTH),
    ("cache", "wb"): (0, ("store",)),
    ("cache", "wt"): (0, ("store",)),
    ("l1", "evict_normal"): (70, _BOTH),
    ("l1", "evict_unchanged"): (70, _BOTH),
    ("l1", "evict_first"): (70, _BOTH),
    ("l1", "evict_last"): (70, _BOTH),
    ("l1", "no_allocate"): (70, _BOTH),
    ("l2", "evict_normal"): (80, _BOTH),
    ("l2", "evict_unchanged"): (80, _BOTH),
    ("l2", "evict_first"): (80, _BOTH),
    ("l2", "evict_last"): (80, _BOTH),
    ("prefetch", 64): (75, ("load",)),
    ("prefetch", 128): (75, ("load",)),
    ("prefetch", 256): (80, ("load",)),
}


@dataclass(frozen=True, kw_only=True)
class Policy:
    """How a global access uses the caches. It changes speed only, never values or ordering.

    Attributes:
        cache: PTX cache operator: "ca" (loads), "cg", "cs", "wb" or "wt" (stores).
        l1: L1 priority: "evict_normal", "evict_unchanged", "evict_first", "evict_last" or "no_allocate".
        l2: L2 priority: "evict_normal", "evict_unchanged", "evict_first" or "evict_last".
        prefetch: Bytes that a load brings into L2: 64, 128 or 256.
    """

    cache: str | None = None
    l1: str | None = None
    l2: str | None = None
    prefetch: int | None = None

    def __post_init__(self) -> None:
        for name, value in _settings(self):
            choices = [choice for field, choice in _LEGAL if field == name]
            if type(value) not in (str, int) or value not in choices:
                raise MemaccessError(f"Policy({name}={value!r}): {name} must be one of {choices}.")
        if self.cache and self.l1:
            raise MemaccessError(
                f"{self}: PTX takes a cache operator or an L1 priority, not both. Drop one of them."
            )

    def __repr__(self) -> str:
        return f"Policy({', '.join(f'{name}={value!r}' for name, value in _settings(self))})"


def _settings(policy: Policy) -> list[tuple[str, str | int]]:
    return [(f.name, value) for f in fields(policy) if (value := getattr(policy, f.name)) is not None]


STREAM = Policy(cache="cs")
"""Data used once: it is the first to be evicted, so that reused data stays."""

L2_ONLY = Policy(cache="cg")
"""Data that should bypass L1."""

KEEP = Policy(l2="evict_last")
"""Data that should stay in L2."""


def require_legal(policy: object, direction: Direction, buffer: str) -> None:
    """Raise unless `policy` is one that some architecture takes on such an access."""
    if not isinstance(policy, Policy):
        raise MemaccessError(
            f"Cannot hint the {direction} of {buffer}: {policy!r} is not a policy. "
            "Pass ma.STREAM, ma.L2_ONLY, ma.KEEP or an ma.Policy(...)."
        )
    for name, value in _settings(policy):
        if direction not in _LEGAL[name, value][1]:
            raise MemaccessError(
                f"Cannot hint the {direction} of {buffer}: PTX has no {name}={value!r} on a {direction}. "
                f"Leave {name} out of the policy."
            )


def supported(policy: Policy, sm: int) -> Policy:
    """The part of `policy` that sm_`sm` has."""
    return replace(policy, **{name: None for name, value in _settings(policy) if _LEGAL[name, value][0] > sm})


def encode(policy: Policy) -> str:
    """The stored form, as it appears in scripts and traces: "v1:cache=cs,prefetch=128"."""
    return f"{_FORMAT}:" + ",".join(f"{name}={value}" for name, value in _settings(policy))


def decode(text: str) -> Policy:
    version, _, body = text.partition(":")
    known = {f"{name}={value}": (name, value) for name, value in _LEGAL}
    items = body.split(",") if body else []
    if version != _FORMAT or not all(item in known for item in items):
        raise MemaccessError(
            f"Cannot read the cache policy {text!r}: it is damaged, or a newer tvm-memaccess wrote it."
        )
    return Policy(**dict(known[item] for item in items))  # type: ignore[arg-type]
