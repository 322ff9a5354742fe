"""Plans how to hand elements to independent threads anew, so that their accesses are wide and adjacent."""

import math
from dataclasses import dataclass

from tvm import tirx

from ...analysis.estimates.banks_and_sectors import stride_along
from ...analysis.kernel import Access, Group, Kernel, Loop, Step, base_alignment, most_trips, ungrouped
from ...analysis.terms import Symbol, Term, apply, substitute, term
from ...core.arch import MAX_ACCESS_BYTES, Arch
from ...core.decisions import Refusal
from .independence import has_independent_iterations, require_independent_threads
from .movable import is_joinable, movable

_THREADS = 256  # in a new block
_SHORT = 16  # iterations of the loops that stay inside a thread


@dataclass(frozen=True)
class WidenPlan:
    """Numbers a block's work items by `axes`, and gives each thread `length` consecutive ones.

    Attributes:
        axes: The thread indices and the counters of `loops`, the fastest first.
        blocks: How many of the old blocks along blockIdx.x a new one takes.
    """

    axes: tuple[Symbol, ...]
    loops: tuple[Loop, ...]
    length: int
    threads: int
    blocks: int
    width: int

    @property
    def slots(self) -> int:
        """The runs of `length` items in an old block."""
        return math.prod(axis.count for axis in self.axes) // self.length


def digits(axes: tuple[Symbol, ...], item: Term) -> dict[Symbol, Term]:
    """The value of each axis for a work item."""
    found = {}
    for axis in axes[:-1]:
        found[axis], item = (apply(name, item, Term(axis.count)) for name in ("mod", "div"))
    return found | {axes[-1]: item}


def _outer_loops(kernel: Kernel) -> list[Loop]:
    """The loops around all the kernel's work whose iterations are independent."""
    loops: list[Loop] = []
    group: Group = kernel.root
    while True:
        nodes = [n for n in ungrouped(group.body) if not isinstance(n.stmt, tirx.DeclBuffer)]
        work = [n for n in nodes if not (isinstance(n, Step) and n.owner)]
        loop = work[0] if len(work) == 1 else None
        if not isinstance(loop, Loop) or not isinstance(loop.stmt, tirx.For):
            return loops
        if not loop.constant_trips or not has_independent_iterations(kernel, loop):
            return loops
        loops.append(loop)
        group = loop


def plan_widening(kernel: Kernel, arch: Arch) -> WidenPlan | None:
    """Plans the widening. Returns None if the accesses are wide and in order already, or if none stores."""
    launch = kernel.launch
    accesses = [access for access in kernel.accesses if access.storage.is_global]
    stores = [access for access in accesses if access.writes]
    threads = [axis for axis in launch.threads if axis.hi]
    if not stores or not threads:
        return None
    lead = max(stores, key=lambda access: access.pattern.width * most_trips(access.step.loops))
    if lead.pattern.width >= MAX_ACCESS_BYTES and stride_along(lead, threads[0]) == lead.pattern.width:
        return None
    require_independent_threads(kernel)
    loops = _outer_loops(kernel)
    axes = tuple(sorted((*threads, *(n.counter for n in loops)), key=lambda axis: stride_along(lead, axis)))
    items = math.prod(axis.count for axis in axes)
    inner = max(most_trips(n for n in access.step.loops if n not in loops) for access in kernel.accesses)
    if inner > _SHORT:
        raise Refusal("unprofitable", "each thread has a long loop, and fewer threads would be slower")
    if (launch.blocks or math.inf) * items < _THREADS * arch.device.sm_count * inner:
        raise Refusal("unprofitable", "it has too little work for fewer threads")
    for access in (access for access in accesses if access.marked and not access.hint):
        raise Refusal("hinted", f"the script chose the very instruction for {access.name}")
    length, width = _widest(kernel, accesses, lead, axes, arch)
    slots = items // length
    blocks = 1
    if grid := next((axis for axis in launch.grid if axis.name == "blockIdx.x"), None):
        most = min(_THREADS // slots, (launch.blocks or math.inf) / arch.device.sm_count, grid.hi + 1)
        blocks = 1 << int(math.log2(max(most, 1)))
    count = min(slots * blocks, _THREADS, arch.threads)
    return WidenPlan(axes, tuple(loops), length, count, blocks if count == slots * blocks else 1, width)


def _widest(
    kernel: Kernel, accesses: list[Access], lead: Access, axes: tuple[Symbol, ...], arch: Arch
) -> tuple[int, int]:
    """The most items in a row for which most bytes move in aligned vectors, and the lead's bytes then."""
    items = math.prod(axis.count for axis in axes)
    plain = set(movable(kernel))
    adjacent = [access for access in accesses if stride_along(access, axes[0]) == access.pattern.width]
    most = MAX_ACCESS_BYTES // max((access.pattern.width for access in adjacent), default=MAX_ACCESS_BYTES)
    reorders = axes[0] is not next(axis for axis in kernel.launch.threads if axis.hi)
    for length in (n for n in (16, 8, 4, 2, 1) if n <= most and items % n == 0):
        slot, place = Symbol("slot", 0, items // length - 1), Symbol("place", 0, length - 1)
        mapping = digits(axes, term(slot) * length + term(place))
        wide, narrow = [], []
        for access in accesses:
            address, width = substitute(access.pattern.address, mapping), access.pattern.width
            first = address - term(place) * width
            alignment = math.gcd((first - first.const).divisor, base_alignment([access]))
            aligned = alignment % (width * length) == 0
            if place not in first.symbols and aligned and access in plain and is_joinable(access, arch):
                wide.append(access)
            elif place in address.symbols:
                narrow.append(access)
        if lead in wide and lead in adjacent and _bytes(wide) >= _bytes(narrow) and (length > 1 or reorders):
            return length, length * lead.pattern.width
    raise Refusal("unaligned", f"neighbouring threads' elements of {lead.name} do not form aligned vectors")


def _bytes(accesses: list[Access]) -> float:
    return sum(access.pattern.width * most_trips(access.step.loops) for access in accesses)
