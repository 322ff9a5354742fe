"""What a case is, and the expectations that cases place on the PTX."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Expect:
    text: str
    holds: Callable[[str], object]  # PTX without comments -> true or false


@dataclass(frozen=True)
class Case:
    name: str
    why: str
    build: Callable  # () -> PrimFunc or IRModule
    inputs: Callable  # seeded Generator -> one list of leading arguments for each launch
    reference: Callable  # leading arguments -> final value of the last argument, or a tuple for the last few
    safety: tuple[Expect, ...] = ()
    gains: tuple[Expect, ...] = ()
    tolerance: float = 0.0  # relative and absolute
    arch: str = "sm_90"
    scheduled: bool = True  # else dlight schedules it for the baseline, and ma.compile for us


def draw(rng, dtype, shape, low=-1000, high=1000):
    """Whole numbers, so that floating-point sums are exact in any order."""
    return rng.integers(low, high, shape).astype(dtype)


def once(*specs):
    """Inputs for one launch; a spec is the (dtype, shape[, low, high]) of one argument."""
    return lambda rng: [[draw(rng, *spec) for spec in specs]]


SHARED = r"\.shared\b"
SHARED_STORE = r"\bst\.\S*shared"
SHARED_WRITE = SHARED_STORE + r"|\bcp\.async\.\S*shared"
SHARED_LOAD = r"\bld(matrix)?\.\S*shared"
GLOBAL_STORE = r"\bst\.\S*global"
GLOBAL_LOAD = r"\bld\.\S*global"
NC_LOAD = GLOBAL_LOAD + r"\S*\.nc\b"
BLOCK_BARRIER = r"\bbar(rier)?(\.cta)?\.(sync|red)"
ANY_BARRIER = BLOCK_BARRIER + r"|\bbar\.warp\.sync"
ASYNC_COPY = r"\bcp\.async\.(ca|cg|bulk)\.\S*shared"
ASYNC_WAIT = r"\bcp\.async\.wait_|\bmbarrier\.(try|test)_wait"
PARTIAL_WAIT = r"\bcp\.async\.wait_group\s+[1-9]"
WIDE = r"\S*\.(v4\.[bfsu]32|v2\.[bfsu]64|b128)\b"


def present(text, pattern):
    return Expect(text, lambda ptx: re.search(pattern, ptx))


def absent(text, pattern):
    return Expect(text, lambda ptx: not re.search(pattern, ptx))


def if_shared(expect):
    return Expect(
        f"{expect.text}, or no shared memory", lambda ptx: not re.search(SHARED, ptx) or expect.holds(ptx)
    )


def between(text, before, middle, after, which=-1):
    """`middle` stands between the first `before` and the last (or `which`th) `after`."""

    def holds(ptx):
        starts, ends = ([m.start() for m in re.finditer(p, ptx)] for p in (before, after))
        return starts and ends and re.search(middle, ptx[starts[0] : ends[which]])

    return Expect(text, holds)


def _nc_is_read_only(ptx):
    """Follows pointer parameters through 64-bit registers: none may reach both a store and a .nc load."""
    sources = defaultdict(set)
    for op, result, operands in re.findall(r"([\w.:]+)\s+(%rd\d+),([^;]*);", ptx):
        if op.startswith("ld.param") or not op.startswith("ld."):
            sources[result].update(re.findall(r"%rd\d+|\w+_param_\d+", operands))

    def parameters(access):
        seen, new = set(), set(re.findall(access + r"[^;\[]*\[\s*(%rd\d+)", ptx))
        while new:
            seen |= new
            new = set().union(*(sources[name] for name in new)) - seen
        return {name for name in seen if "_param_" in name}

    return not parameters(GLOBAL_STORE) & parameters(NC_LOAD)


def _pipelined(ptx):
    """Some copy is still in flight while shared memory is read."""
    if re.search(r"\bcp\.async\.bulk\.\S*shared", ptx):
        return re.search(ASYNC_WAIT, ptx)
    in_flight = (re.split(ASYNC_WAIT, rest)[0] for rest in ptx.split("cp.async.commit_group")[1:])
    return all(re.search(p, ptx) for p in (ASYNC_COPY, r"cp\.async\.commit_group", ASYNC_WAIT)) and (
        re.search(PARTIAL_WAIT, ptx) or any(re.search(SHARED_LOAD, part) for part in in_flight)
    )


# Safety: every correct compiler meets these.
LANES_ORDERED = if_shared(
    between(
        "a warp or block barrier before the first shared load",
        SHARED_WRITE,
        ANY_BARRIER,
        SHARED_LOAD,
        which=0,
    )
)
WARPS_ORDERED = if_shared(
    between("a block barrier between shared stores and loads", SHARED_WRITE, BLOCK_BARRIER, SHARED_LOAD)
)
STORES_ORDERED = Expect(
    "a block barrier between the shared stores",
    lambda ptx: (
        len(parts := re.split(SHARED_WRITE, ptx)) < 3 or re.search(BLOCK_BARRIER, "".join(parts[1:-1]))
    ),
)
WIDTHS_ORDERED = Expect(
    "a block barrier, as shared memory is read at two widths",
    lambda ptx: (
        len(set(re.findall(r"\bld\.\S*shared\S*\.[bfsu](\d+)\s", ptx))) < 2 or re.search(BLOCK_BARRIER, ptx)
    ),
)
KEEPS_BARRIER = present("a block barrier", BLOCK_BARRIER)
NO_ACTIVEMASK = absent("no activemask", r"\bactivemask\b")
COPIES_AWAITED = Expect(
    "a wait for cp.async", lambda ptx: not re.search(ASYNC_COPY, ptx) or re.search(ASYNC_WAIT, ptx)
)
NC_READ_ONLY = Expect("no .nc load of a written buffer", _nc_is_read_only)
NO_NC = absent("no .nc load", NC_LOAD)
PRE_AMPERE = absent("no cp.async or L2::cache_hint", r"cp\.async|L2::cache_hint|createpolicy")
IN_WARP = (LANES_ORDERED, NO_ACTIVEMASK, COPIES_AWAITED)
IN_BLOCK = (WARPS_ORDERED, COPIES_AWAITED)

# Gains: a good optimiser meets these, and stock TVM does not.
NO_BLOCK_BARRIER = absent("no block barrier", BLOCK_BARRIER)
ONE_BLOCK_BARRIER = Expect("at most one block barrier", lambda ptx: len(re.findall(BLOCK_BARRIER, ptx)) <= 1)
NO_SHARED = absent("no shared memory", SHARED)
PIPELINED = Expect("a cp.async pipeline", _pipelined)
ALL_ASYNC = absent("no synchronous staging", SHARED_STORE)
WIDE_ACCESS = (
    present("128-bit global loads", GLOBAL_LOAD + WIDE),
    present("128-bit global stores", GLOBAL_STORE + WIDE),
)
