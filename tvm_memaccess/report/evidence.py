"""Looks in the PTX and the SASS for what each decision should have left there."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePath

from ..core.decisions import Decision
from ..ir import ops

_PTX_LINE, _SASS_LINE = r"\.loc\s+(\d+) (\d+)", r'//## File "([^"]*)", line (\d+)'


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
    """Searches the code for each decision. Its SASS must come from the same line of CUDA as its PTX.

    Args:
        kernels: Maps each kernel to the function that launches it.
        ptx: With line information, as `sass` has too.
    """
    files = dict(re.findall(r'^\s*\.file\s+(\d+) "([^"]*)"', ptx, re.M))
    ptx_of, sass_of = sections(ptx, r"\.entry (\w+)\("), sections(sass, r"^\.text\.(\w+):")
    patterns = {start: pattern for op in ops.TABLE.values() for start, pattern in op.sass.items()}
    found = []
    for decision, wanted in expected:
        own = [name for name, function in kernels.items() if function == decision.function]
        its_ptx = _by_line("".join(ptx_of.get(name, "") for name in own), _PTX_LINE)
        its_sass = _by_line("".join(sass_of.get(name, "") for name in own), _SASS_LINE)
        lines = {(PurePath(files[file]).name, line) for file, line, code in its_ptx if wanted in code}
        from_there = "".join(code for file, line, code in its_sass if (PurePath(file).name, line) in lines)
        match = re.search(patterns[max(filter(wanted.startswith, patterns), key=len)], from_there)
        found.append(Evidence(decision.function, decision.subject, wanted, bool(lines), match and match[0]))
    return tuple(dict.fromkeys(found))


def _by_line(code: str, opening: str) -> list[tuple[str, str, str]]:
    """Splits code into (file, line, instructions) at each `opening`, which captures the first two."""
    parts = re.split(opening, code)
    return list(zip(parts[1::3], parts[2::3], parts[3::3], strict=True))
