"""Looks in the PTX and the SASS for what each decision should have left there."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from ..decisions import Decision
from ..ir import ops


@dataclass(frozen=True)
class Evidence:
    """Whether the instruction `ptx` was found. `in_sass` is its SASS instruction, or None if missing."""

    function: str
    subject: str
    ptx: str
    in_ptx: bool
    in_sass: str | None

    @property
    def confirmed(self) -> bool:
        return self.in_ptx and self.in_sass is not None


def sections(text: str, opening: str) -> dict[str, str]:
    """The text of each kernel, by the name that `opening` captures."""
    parts = re.split(opening, text, flags=re.M)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def evidence_for(
    expected: Iterable[tuple[Decision, str]], kernels: dict[str, str], ptx: str, sass: str
) -> tuple[Evidence, ...]:
    """Searches the code for each decision. `kernels` maps each kernel to the function that launches it."""
    forms = sections(ptx, r"\.entry (\w+)\("), sections(sass, r"^\.text\.(\w+):")
    patterns, found = {start: sass for op in ops.TABLE.values() for start, sass in op.sass.items()}, []
    for decision, wanted in expected:
        own = [name for name, function in kernels.items() if function == decision.function]
        its_ptx, its_sass = ("".join(form.get(name, "") for name in own) for form in forms)
        match = re.search(patterns[max(filter(wanted.startswith, patterns), key=len)], its_sass)
        in_ptx, in_sass = wanted in its_ptx, match and match[0]
        found.append(Evidence(decision.function, decision.subject, wanted, in_ptx, in_sass))
    return tuple(dict.fromkeys(found))
