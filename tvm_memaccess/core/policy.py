"""`ma.Policy`: how an access uses the caches, which instructions take it, and how it is stored."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from .arch import Arch, Feature
from .errors import MemaccessError

Direction = Literal["load", "store"]
Use = Literal["load", "store", "copy", "prefetch"]

_FORMAT = "v1"
SCOPES = ("cta", "cluster", "gpu", "sys")  # narrowest first
_BOTH, _CACHED = ("load", "store"), ("load", "store", "copy")

# (field, value) -> (the feature that it needs, the instructions that take it)
LEGAL: dict[tuple[str, Any], tuple[Feature, tuple[str, ...]]] = {
    ("cache", "ca"): (Feature.CUDA, ("load", "copy")),
    ("cache", "cg"): (Feature.CUDA, _CACHED),
    ("cache", "cs"): (Feature.CUDA, _BOTH),
    ("cache", "lu"): (Feature.CUDA, ("load",)),
    ("cache", "cv"): (Feature.CUDA, ("load",)),
    ("cache", "wb"): (Feature.CUDA, ("store",)),
    ("cache", "wt"): (Feature.CUDA, ("store",)),
    ("l1", "evict_normal"): (Feature.L1_PRIORITIES, _BOTH),
    ("l1", "evict_unchanged"): (Feature.L1_PRIORITIES, _BOTH),
    ("l1", "evict_first"): (Feature.L1_PRIORITIES, _BOTH),
    ("l1", "evict_last"): (Feature.L1_PRIORITIES, _BOTH),
    ("l1", "no_allocate"): (Feature.L1_PRIORITIES, _BOTH),
    ("l2", "evict_normal"): (Feature.L2_POLICIES, (*_CACHED, "prefetch")),
    ("l2", "evict_unchanged"): (Feature.L2_POLICIES, _CACHED),
    ("l2", "evict_first"): (Feature.L2_POLICIES, _CACHED),
    ("l2", "evict_last"): (Feature.L2_POLICIES, (*_CACHED, "prefetch")),
    ("rest", "evict_first"): (Feature.L2_POLICIES, _CACHED),
    ("rest", "evict_unchanged"): (Feature.L2_POLICIES, _CACHED),
    ("prefetch", 64): (Feature.L2_PREFETCH, ("load", "copy")),
    ("prefetch", 128): (Feature.L2_PREFETCH, ("load", "copy")),
    ("prefetch", 256): (Feature.L2_POLICIES, ("load", "copy")),
    ("nc", True): (Feature.CUDA, ("load",)),
    ("nc", "unsafe"): (Feature.CUDA, ("load",)),
    ("nc", False): (Feature.CUDA, ("load",)),
    ("order", "volatile"): (Feature.CUDA, _BOTH),
    ("order", "relaxed"): (Feature.ORDERS, _BOTH),
    ("order", "acquire"): (Feature.ORDERS, ("load",)),
    ("order", "release"): (Feature.ORDERS, ("store",)),
    ("scope", "cta"): (Feature.ORDERS, _BOTH),
    ("scope", "cluster"): (Feature.CLUSTERS, _BOTH),
    ("scope", "gpu"): (Feature.ORDERS, _BOTH),
    ("scope", "sys"): (Feature.ORDERS, _BOTH),
}
_PART_OF_L2 = ("fraction", "span")  # Not in LEGAL, since any number will do. They are legal where `rest` is.
_ORDERING = ("order", "scope")


@dataclass(frozen=True, kw_only=True)
class Policy:
    """How an access uses the caches and, with `order`, how it is ordered. Without that it changes only speed.

    Attributes:
        cache: PTX cache operator: "cg" or "cs"; "ca", "lu" or "cv" for loads; "wb" or "wt" for stores.
        l1: L1 priority: "evict_normal", "evict_unchanged", "evict_first", "evict_last" or "no_allocate".
        l2: L2 priority: "evict_normal", "evict_unchanged", "evict_first" or "evict_last".
        fraction: The share of accesses, above 0 and at most 1, that get the L2 priority.
        span: Instead, the bytes (start, stop) of the buffer that get it.
        rest: The L2 priority of the others: "evict_first", or by default "evict_unchanged".
        prefetch: Bytes that a load brings into L2: 64, 128 or 256.
        nc: Whether a load goes through the read-only cache. By default it does where that is proved safe.
            True insists, and is an error where it is not. "unsafe" needs no proof, and may read stale data.
        order: "relaxed", "acquire" (loads), "release" (stores) or "volatile".
        scope: The threads that an order holds among: "cta", "cluster", "gpu" (the default) or "sys".
    """

    cache: str | None = None
    l1: str | None = None
    l2: str | None = None
    fraction: float | None = None
    span: tuple[int, int] | None = None
    rest: str | None = None
    prefetch: int | None = None
    nc: bool | str | None = None
    order: str | None = None
    scope: str | None = None

    def __post_init__(self) -> None:
        for name, value in _settings(self):
            choices = [choice for field, choice in LEGAL if field == name]
            if name not in _PART_OF_L2 and not any(type(value) is type(c) and value == c for c in choices):
                raise MemaccessError(f"Policy({name}={value!r}): {name} must be one of {choices}.")
        if rule := _broken_rule(self):
            raise MemaccessError(f"{self}: {rule}.")

    def __repr__(self) -> str:
        return f"Policy({', '.join(f'{name}={value!r}' for name, value in _settings(self))})"


def _settings(policy: Policy) -> list[tuple[str, Any]]:
    return [(f.name, value) for f in fields(policy) if (value := getattr(policy, f.name)) is not None]


def _broken_rule(p: Policy) -> str | None:
    is_partial = p.fraction is not None or p.span is not None
    is_fraction = type(p.fraction) in (int, float) and 0 < (p.fraction or 0) <= 1
    is_pair = type(p.span) is tuple and list(map(type, p.span)) == [int, int]
    is_span = is_pair and p.span and 0 <= p.span[0] < p.span[1] < 1 << 32
    is_volatile = p.order == "volatile"
    rules = {
        "PTX takes a cache operator or an L1 priority, not both. Drop one of them": p.cache and p.l1,
        "fraction must be above 0 and at most 1": p.fraction is not None and not is_fraction,
        "span must be a tuple (start, stop) of bytes, below 4 GiB": p.span is not None and not is_span,
        "give fraction or span, not both": p.fraction is not None and p.span is not None,
        "fraction and span say where an L2 priority applies. Give l2 too": is_partial and not p.l2,
        "rest is for what a fraction or span leaves out. Give one of those too": p.rest and not is_partial,
        f"PTX has no .nc with .{p.cache}. Drop one of them": p.nc and p.cache in ("lu", "cv"),
        ".nc is outside the memory model, so it cannot be ordered. Drop nc": p.nc and p.order,
        "PTX takes no cache operator on an ordered access. Use l1 or l2 instead": p.order and p.cache,
        "a volatile access takes only prefetch. Use relaxed": is_volatile and (p.l1 or p.l2 or p.scope),
        "scope says among whom an order holds. Give order too": p.scope and not p.order,
    }
    return next((rule for rule, broken in rules.items() if broken), None)


STREAM = Policy(cache="cs")
"""Data used once: it is the first to be evicted, so that reused data stays."""

L2_ONLY = Policy(cache="cg")
"""Data that should bypass L1."""

KEEP = Policy(l2="evict_last")
"""Data that should stay in L2."""

COHERENT = Policy(order="relaxed", scope="gpu")
"""Data that another block or kernel may be writing: a load sees its stores sooner or later."""


def _entry(name: str, value: Any) -> tuple[Feature, tuple[str, ...]]:
    return LEGAL["rest", "evict_first"] if name in _PART_OF_L2 else LEGAL[name, value]


def require_legal(policy: object, use: Use, buffer: str, scope: str = "global") -> None:
    """Raises unless some architecture accepts `policy` on this kind of access."""
    start = f"Cannot hint the {use} of {buffer}"
    if not isinstance(policy, Policy):
        raise MemaccessError(
            f"{start}: {policy!r} is not a policy. "
            "Pass ma.STREAM, ma.L2_ONLY, ma.KEEP, ma.COHERENT or an ma.Policy(...)."
        )
    if scope != "global" and (not scope.startswith("shared") or policy != ordering_of(policy)):
        raise MemaccessError(
            f"{start}: it is in {scope} memory, and only global memory is cached. "
            "Hint the global buffer that it is copied from or to."
        )
    for name, value in _settings(policy):
        if use not in _entry(name, value)[1]:
            advice = f"Leave {name} out of the policy."
            raise MemaccessError(f"{start}: PTX has no {name}={value!r} on a {use}. {advice}")


def takes(policy: Policy, use: Use) -> bool:
    return all(use in _entry(name, value)[1] for name, value in _settings(policy))


def ordering_of(policy: Policy) -> Policy:
    """The policy's order and scope, without its speed hints."""
    return Policy(order=policy.order, scope=policy.scope)


def for_copy(policy: Policy) -> Policy:
    """The policy for a cp.async. That has no .cs, so a stream gets the L2 priority evict_first instead."""
    return replace(policy, cache=None, l2=policy.l2 or "evict_first") if policy.cache == "cs" else policy


def made_safe(policy: Policy, scope: str = "sys") -> Policy:
    """The policy without what could read or leave stale data. Unproved .nc becomes a relaxed load."""
    if policy.nc == "unsafe":
        return Policy(order="relaxed", scope=scope)
    l1, cache = (None if value in ("no_allocate", "lu") else value for value in (policy.l1, policy.cache))
    return replace(policy, cache=cache, l1=l1, nc=None)


def supported(policy: Policy, arch: Arch) -> Policy:
    """The policy without the hints that `arch` lacks. Raises if it lacks the order."""
    lacking = [name for name, value in _settings(policy) if not arch.has(_entry(name, value)[0])]
    if set(lacking) & set(_ORDERING):
        first = max(_entry(name, value)[0].first for name, value in _settings(ordering_of(policy)))
        raise MemaccessError(f"{ordering_of(policy)} needs sm_{first}, and the target is {arch.name}.")
    return replace(policy, **dict.fromkeys(lacking))


def encode(policy: Policy) -> str:
    """The stored form, as it appears in scripts and traces: "v1:cache=cs,prefetch=128"."""
    texts = ((name, "{}-{}".format(*v) if name == "span" else v) for name, v in _settings(policy))
    return f"{_FORMAT}:" + ",".join(f"{name}={text}" for name, text in texts)


def decode(text: str) -> Policy:
    version, _, body = text.partition(":")
    known = {(name, str(value)): value for name, value in LEGAL}
    settings: dict[str, Any] = {}
    try:
        for name, _, value in (item.partition("=") for item in body.split(",") if body):
            if name == "span":
                settings[name] = tuple(map(int, value.split("-")))
            else:
                settings[name] = float(value) if name == "fraction" else known[name, value]
        if version != _FORMAT:
            raise ValueError(version)
    except (KeyError, ValueError):
        raise MemaccessError(
            f"Cannot read the cache policy {text!r}: it is damaged, or a newer tvm-memaccess wrote it."
        ) from None
    return Policy(**settings)
