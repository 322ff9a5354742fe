"""The report's wording, which the text form and the HTML page share."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..core.decisions import Decision, Estimate
from .evidence import Evidence
from .facts import GlobalAccess, KernelFacts, SharedAccess

_POOR_COALESCING = 0.8  # The report warns of an access that uses no more of its sectors.
_REUSED = 1.5  # uses of each byte


class Section(NamedTuple):
    function: str
    decisions: list[Decision]
    barriers: str | None
    kernels: list[KernelFacts]
    evidence: list[Evidence]
    estimate: Estimate | None


class Contents(NamedTuple):
    architecture: str
    sections: list[Section]
    problem: str | None


def in_plain_text(contents: Contents) -> str:
    lines = []
    for function, decisions, barriers, kernels, evidence, estimate in contents.sections:
        rows = [
            f"  {sign} {lever:<8} {of}: {why} [{code}]"
            for sign, lever, of, why, code in decision_rows(decisions).values()
        ]
        lines += [f"{function}:", *(rows or ["  nothing to do"])]
        if estimate:
            lines.append(f"  time: {estimate}")
        if barriers:
            lines.append(f"  {barriers}")
        for kernel in kernels:
            lines.append(f"  {kernel.name}: {launch_words(kernel)}")
            lines += aligned([row for row, _ in access_rows(kernel)], 4)
        lines += [f"  {'=' if found.confirmed else '!'} {evidence_words(found)}" for found in evidence]
    return "\n".join(lines + ([contents.problem] if contents.problem else []))


def _times(count: int) -> str:
    return f" (in {count} places)" if count > 1 else ""


def decision_rows(decisions: Iterable[Decision]) -> dict[Decision, list[str]]:
    rows = Counter(decisions).items()
    return {
        d: ["+" if d.applied else "-", d.lever, d.subject, d.message + _times(n), d.code] for d, n in rows
    }


def barrier_words(counts: dict[str, Any]) -> str | None:
    def words(found: dict[str, int]) -> str:
        return ", ".join(f"{n} {kind}" for kind, n in found.items() if n) or "none"

    before, after = counts["before"], counts["after"]
    if not any([*(before or {}).values(), *after.values()]):
        return None
    return f"barriers: {words(after)}" + (f"; stock TVM has {words(before)}" if before else "")


def launch_words(kernel: KernelFacts) -> str:
    parts = []
    if kernel.threads:
        blocks = {None: "blocks", 1: "1 block"}.get(kernel.blocks, f"{kernel.blocks} blocks")
        parts.append(f"{blocks} of {kernel.threads} threads")
    if used := kernel.resources:
        spills = f"{used.local_bytes} bytes spilled or in local memory" if used.local_bytes else "no spills"
        parts.append(f"{used.registers} registers, {spills}, {used.shared_bytes} bytes of shared memory")
        if used.occupancy is not None:
            blocks = f"{used.blocks_per_sm} an SM, limited by {used.limited_by}"
            parts.append(f"occupancy {used.occupancy:.0%} ({blocks})")
    return "; ".join(parts)


def access_rows(kernel: KernelFacts) -> list[tuple[list[str], bool]]:
    """The cells for each access, and whether it wastes sectors or has bank conflicts."""

    def row(space: str, access: GlobalAccess | SharedAccess, notes: list[Any]) -> list[str]:
        words = ", ".join(filter(None, notes)) + _times(access.count)
        return [space, access.kind, access.buffer, f"{access.width} B", words]

    rows = []
    for access in kernel.global_accesses:
        share, uses = access.coalescing, access.uses or 0
        is_poor = share is not None and share <= _POOR_COALESCING
        sectors = f"uses {share:.0%} of its sectors" if is_poor else "coalesced" if share else "looked up"
        reuse = f"each byte used about {uses:.0f} times" if uses >= _REUSED else "used once"
        rows.append((row("global", access, [sectors, reuse if uses else None, access.policy]), is_poor))
    for shared in kernel.shared_accesses:
        fine = {None: "looked up", 1: "no bank conflict"}
        conflict = f"{shared.ways}-way bank conflict: pad or swizzle"
        rows.append((row("shared", shared, [fine.get(shared.ways, conflict)]), shared.ways not in fine))
    return rows


def evidence_words(found: Evidence) -> str:
    if found.confirmed:
        return f"{found.subject}: {found.ptx} is in the PTX, and {found.in_sass} in the SASS"
    form = "SASS" if found.in_ptx else "PTX"
    return f"{found.subject}: {found.ptx} is NOT in the {form}; the compiler may have found it unused"


def aligned(rows: list[list[str]], indent: int) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [(" " * indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]
