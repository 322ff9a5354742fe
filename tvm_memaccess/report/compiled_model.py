"""What `ma.explain` says of a model or a function that `torch.compile` has given to our back end."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from ..core.errors import MemaccessError
from .text import aligned

if TYPE_CHECKING:
    from ..torch_backend.history import CompiledPart

_FORMAT = 1


@dataclass(frozen=True)
class Compile:
    """One compile of a graph: its inputs' types and shapes, and its forward and backward parts."""

    inputs: list[str]
    parts: list[CompiledPart]


@dataclass(frozen=True)
class Graph:
    """What Dynamo traced of one Python function, or of the part of it that follows a graph break."""

    source: str
    compiles: list[Compile]


@dataclass(frozen=True)
class ModelReport:
    """The graphs that were compiled for a model. `str(report)` is the text form."""

    graphs: list[Graph]

    def to_json(self) -> str:
        return json.dumps({"version": _FORMAT, **asdict(self)}, indent=2)

    def __str__(self) -> str:
        lines = []
        for number, graph in enumerate(self.graphs, 1):
            lines.append(f"graph {number}, {graph.source}: {_counted(len(graph.compiles), 'compile')}")
            for attempt, each in enumerate(graph.compiles, 1):
                lines.append(f"  compile {attempt}, for ({', '.join(each.inputs)})")
                lines += (line for part in each.parts for line in _lines_of(part))
        return "\n".join(lines)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _lines_of(part: CompiledPart) -> list[str]:
    if part.problem:
        return [f"    {part.kind}: all of it runs in PyTorch. {part.problem}"]
    kernels = _counted(sum(kernel.calls for kernel in part.kernels), "kernel")
    lines = [f"    {part.kind}: {kernels} in {_counted(part.segments, 'native call')}"]
    if total := sum(kernel.calls * kernel.estimate.micros for kernel in part.kernels if kernel.estimate):
        lines[0] += f", about {total:.0f} µs"
    rows = [[f"{each.calls} x", each.name, str(each.estimate or ""), each.schedule] for each in part.kernels]
    for kernel, row in zip(part.kernels, aligned(rows, 6), strict=True):
        lines += [row, *(f"          {words}" for words in kernel.unfused)]
    return lines + [f"      PyTorch runs {fallback}" for fallback in dict.fromkeys(part.fallbacks)]


def explain_compiled(compiled: Any) -> ModelReport:
    from ..torch_backend.history import compiles_of

    graphs: dict[Any, Graph] = {}
    for record in compiles_of(compiled):
        graph = graphs.setdefault((record.frame, record.source), Graph(record.source, []))
        graph.compiles.append(Compile(record.inputs, list(record.parts)))
    if not graphs:
        raise MemaccessError(
            'Nothing has been compiled for this model. Call torch.compile(model, backend="memaccess") and '
            "run the result once. For a TVM module, pass a target too."
        )
    return ModelReport(list(graphs.values()))
