"""What `ma.tune` may vary in one function. Every choice gives right results."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from tvm import tirx

from .policy import L2_ONLY, STREAM, Policy
from .stored import from_json, to_json

KEY = "memaccess.choice"  # of a function's attribute, and of the annotation in a tuning record's trace

# The (load, store) policies for data that is used once.
STREAM_POLICIES = {
    "plain": (Policy(), Policy()),
    "evict_first": (STREAM, STREAM),
    "loads_evict_first": (STREAM, Policy()),
    "l2_only": (L2_ONLY, Policy()),
    "no_allocate": (Policy(l1="no_allocate"), Policy()),
}

MMA_TILES = 8  # The matmul rule's tiles for wgmma come after these.
VALUES: dict[str, tuple[Any, ...]] = {
    "rules": (False,),
    "barriers": (False,),
    "shuffles": (False,),
    "remap": (False,),
    "merge": (1, 2, 4, 8, 16),
    "fold": (1, 2, 4, 8, 16, 32),
    "stages": (1, 2, 3, 4, 6, 8, 12),
    "via": ("cp.async", "bulk"),
    "tile": tuple(range(MMA_TILES + 22)),
    "streams": tuple(STREAM_POLICIES),
    "width": (4, 8, 16),
    "threads": (0.25, 0.5, 2, 4),
    "parts": (1, 2, 4, 8, 16, 64),
}


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One candidate of `ma.tune`. A field that is None is left to the heuristics.

    Attributes:
        rules, barriers, shuffles, remap: False turns that switch of `ma.Options` off.
        merge: How many blocks of a schedule become one.
        fold: How many of its threads become one.
        stages: The stages of each automatic pipeline. 1 means no pipeline.
        via: The route of those pipelines' copies.
        tile: The position of a tile in the matmul rule's list.
        streams: A key of `STREAM_POLICIES`.
        width: The most bytes in one access of a rule's kernel.
        threads: A factor on the threads that a rule gives a row or a block.
        parts: The blocks among which a rule splits a reduction.
    """

    rules: bool | None = None
    barriers: bool | None = None
    shuffles: bool | None = None
    remap: bool | None = None
    merge: int | None = None
    fold: int | None = None
    stages: int | None = None
    via: str | None = None
    tile: int | None = None
    streams: str | None = None
    width: int | None = None
    threads: float | None = None
    parts: int | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def __str__(self) -> str:
        words = ", ".join(f"{name}={value}" for name, value in self.settings.items())
        return "stock" if self == STOCK else words or "default"

    def encode(self) -> str:
        return to_json(self.settings)


# What stock TVM builds, but with any barrier that it lacks.
STOCK = Choice(rules=False, barriers=False, shuffles=False, remap=False, stages=1, streams="plain")


def decode(text: str) -> Choice:
    with from_json(text, "tuned choice ", "Tune again into an empty folder.") as stored:
        if any(value not in VALUES[name] for name, value in stored.items()):
            raise ValueError("unknown value")
        choice = Choice(**stored)
        return STOCK if replace(choice, remap=False) == STOCK else choice  # Older records do not name remap.


def choice_of(func: tirx.PrimFunc) -> Choice:
    return decode(str(func.attrs[KEY])) if KEY in func.attrs else Choice()
