"""Finds the widest cp.async that can make a copy."""

from dataclasses import dataclass, replace

from ...analysis.kernel import Access, Branch, Kernel, Loop, Node, Step, base_alignment, ungrouped, walk
from ...analysis.terms import Symbol, Term, apply, conjuncts, slack, term
from ...core.arch import ASYNC_BYTES
from ...core.decisions import Refusal


@dataclass(frozen=True)
class Piece:
    """What one cp.async copies.

    Attributes:
        length: Its number of elements.
        merged: The innermost loop, if each cp.async stands for several of its iterations.
        team: Or else, the neighbours along threadIdx.x for whom the first of them copies.
        checked: The source's alignment depends on a size or an offset, and is tested at run time.
    """

    length: int
    merged: Loop | None = None
    team: int = 1
    checked: bool = False


def widest_piece(
    kernel: Kernel, node: Node, loop: Loop, store: Access, loads: list[Access], may_merge: bool
) -> Piece:
    name = store.storage.name
    width = store.elements.width
    ends = [store, *loads]
    size = width * store.node.indices[0].ty.dtype.lanes
    dtype = store.buffer.dtype
    if dtype.bits < 8 or any((a.buffer.dtype, a.pattern.width) != (dtype, size) for a in ends):
        raise Refusal("unaligned", f"the elements of a vector copied to {name} are not adjacent whole bytes")
    inner = node.loops[-1]
    x = kernel.launch.threads[0]
    trips = inner.constant_trips if inner is not loop and _holds_only(inner, node) else None
    pieces = [piece for piece in ASYNC_BYTES if base_alignment(ends) % piece == 0 and piece % width == 0]
    for piece in pieces:
        if size % piece == 0 and all(a.pattern.address.divisor % piece == 0 for a in ends):
            return Piece(piece // width)
        if may_merge and piece % size == 0 and piece > size:
            count = piece // size
            if trips and trips % count == 0 and _adjacent(inner.counter, count, inner.body, ends):
                return Piece(piece // width, merged=inner)
            # Each thread must run the same iterations as its team's first.
            together = all(around.trips.uniform for around in node.loops)
            steps = [node, *(step for step in kernel.definitions.values() if loop in step.loops)]
            if together and (x.hi + 1) % count == 0 and _adjacent(x, count, steps, ends):
                return Piece(piece // width, team=count)
    for piece in pieces:
        is_aligned = size % piece == store.pattern.address.divisor % piece == 0
        if is_aligned and all(_may_be_aligned(load.pattern.address, piece) for load in loads):
            return Piece(piece // width, checked=True)
    raise Refusal(
        "unaligned",
        f"the copy to {name} cannot be cut into aligned pieces of 4, 8 or 16 bytes. "
        "Pad its rows, or let each thread copy at least 4 adjacent bytes",
    )


def _may_be_aligned(address: Term, piece: int) -> bool:
    """Whether the address is aligned if the run-time sizes and offsets in it are."""

    def is_given(symbol: Symbol) -> bool:
        return symbol.uniform and not symbol.exhaustive and not symbol.name.startswith("blockIdx")

    return (address - address.where(lambda atom: any(map(is_given, atom.symbols)))).divisor % piece == 0


def _holds_only(loop: Loop, copy: Node) -> bool:
    def stores(nodes: list[Node]) -> list[Node]:
        found = []
        for node in ungrouped(nodes):
            if isinstance(node, Branch) and node is not copy:
                found += stores(node.children)
            elif not isinstance(node, Step) or any(a.writes and a.storage.shared for a in node.accesses):
                found.append(node)
        return found

    return stores(loop.body) == [copy]


def _adjacent(symbol: Symbol, count: int, nodes: list[Node], ends: list[Access]) -> bool:
    """Whether each run of `count` values of a counter or a thread index copies one aligned piece.

    Every guard, and every choice among `nodes`, must give the whole run one verdict.
    """
    steps = (n.header if isinstance(n, Branch) else n for n in walk(nodes) if isinstance(n, Step | Branch))
    choices = tuple(part for step in steps for choice in step.choices for part in conjuncts(choice))
    run = term(Symbol("run", 0, (symbol.hi + 1) // count - 1, exhaustive=True)) * count
    within = Symbol("within", 0, count - 1, exhaustive=True)
    mapping = {symbol: run + term(within)}

    def is_opaque(other: Symbol) -> bool:
        """Whether the symbol stands for a loaded value, which may differ along the run."""
        return symbol in other.loops if symbol.uniform else not (other.uniform or other.exhaustive)

    for access in ends:
        pattern = replace(access.pattern, guards=access.pattern.guards + choices).substitute(mapping)
        start = pattern.address - term(within) * pattern.width
        if within in start.symbols or start.divisor % (count * pattern.width):
            return False
        if any(is_opaque(other) for value in (start, *pattern.guards) for other in value.symbols):
            return False
        if any(within in _in_steps_of(count, guard).symbols for guard in pattern.guards):
            return False
    return True


def _in_steps_of(step: int, guard: Term) -> Term:
    """Rewrites `x >= 0` as `x // step >= 0`, which drops terms too small to change the result."""
    margin = slack(guard)
    return guard if margin is None else apply("div", margin, Term(step))
