"""`ma.explain` and the report that it returns."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

import tvm

from .. import driver
from ..decisions import Decision
from ..options import Options
from ..passes.lowering import lower

_FORMAT = 1


@dataclass(frozen=True)
class Report:
    """What compiling a module would do. `str(report)` is the text form.

    Attributes:
        functions: The name of each PrimFunc.
        decisions: One for each thing done or declined, in the order of the passes.
    """

    functions: tuple[str, ...]
    decisions: tuple[Decision, ...]

    def to_json(self) -> str:
        return json.dumps({"version": _FORMAT, **asdict(self)}, indent=2)

    def __str__(self) -> str:
        lines = []
        for function in self.functions:
            lines.append(f"{function}:")
            own = Counter(decision for decision in self.decisions if decision.function == function)
            for d, count in own.items():
                times = f" ({count} times)" if count > 1 else ""
                lines.append(
                    f"  {'+' if d.applied else '-'} {d.lever:<8} {d.subject}: {d.message}{times} [{d.code}]"
                )
            if not own:
                lines.append("  nothing to do")
        return "\n".join(lines)


def explain(mod: Any, target: Any, *, options: Options | None = None) -> Report:
    """What `ma.compile` does to each buffer, barrier, loop and hint, and why not more. It needs no GPU."""
    functions: tvm.IRModule = driver.tir_of(mod, driver.as_target(target), options)
    names = tuple(sorted(str(name.name_hint) for name in functions.get_global_vars()))
    return Report(names, tuple(lower(functions)[1]))
