"""Looks in the PTX and the SASS for what each decision should have left there."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from ..decisions import Decision

# The start of a PTX instruction -> what the assembler makes of it
_SASS: dict[str | tuple[str, ...], str] = {
    "ld.global.cs": r"LDG\S*\.EF\S*",
    "st.global.cs": r"STG\S*\.EF\S*",
    ("ld.relaxed", "ld.acquire", "ld.volatile"): r"LDG\S*\.STRONG\S*|\bLDS\S*",
    ("st.relaxed", "st.release", "st.volatile"): r"STG\S*\.STRONG\S*|\bSTS\S*",
    "ld.": r"\bLD[GS]?\b\S*",
    "st.": r"\bST[GS]?\b\S*",
    "cp.async.bulk": r"UBLKCP\S*",
    "cp.async": r"LDGSTS\S*",
    "prefetch": r"CCTL\S*",
    "discard": r"CCTL\S*",
    "shfl.sync": r"SHFL\S*",
    "barrier.sync": r"\bBAR\S*",
}


@dataclass(frozen=True)
class Evidence:
    """`in_sass` is an instruction that stands for `ptx` there, or None if there is none."""

    function: str
    subject: str
    ptx: str
    in_ptx: bool
    in_sass: str | None

    @property
    def confirmed(self) -> bool:
        return self.in_ptx and self.in_sass is not None


def _expected(decision: Decision) -> str | None:
    if decision.code == "hinted":
        return re.split("[ ,]", decision.message)[0]
    if decision.code == "pipelined":
        routes = {"in bulk copies": "cp.async.bulk", "-byte cp.async": "cp.async.c"}
        return next((ptx for words, ptx in routes.items() if words in decision.message), None)
    if decision.code in ("shuffled", "warp-staged"):
        return "shfl.sync"
    return "barrier.sync" if "a named barrier" in decision.message else None


def sections(text: str, opening: str) -> dict[str, str]:
    """The text of each kernel, by the name that `opening` captures."""
    parts = re.split(opening, text, flags=re.M)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def evidence_for(
    decisions: Iterable[Decision], kernels: dict[str, str], ptx: str, sass: str
) -> tuple[Evidence, ...]:
    """`kernels` gives each kernel's function."""
    forms = sections(ptx, r"\.entry (\w+)\("), sections(sass, r"^\.text\.(\w+):")
    found = []
    for decision in decisions:
        if decision.applied and (wanted := _expected(decision)):
            own = [name for name, function in kernels.items() if function == decision.function]
            its_ptx, its_sass = ("".join(form.get(name, "") for name in own) for form in forms)
            match = re.search(next(v for start, v in _SASS.items() if wanted.startswith(start)), its_sass)
            shown = wanted.removesuffix(".c")
            found.append(
                Evidence(decision.function, decision.subject, shown, wanted in its_ptx, match and match[0])
            )
    return tuple(dict.fromkeys(found))
