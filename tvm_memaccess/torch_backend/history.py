"""Remembers what the back end has compiled, and for which of the user's models, for `ma.explain`."""

import inspect
import itertools
import sys
import traceback
import weakref
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch._guards import CompileContext

from ..runtime.launchers import Kernel
from .scalars import type_name
from .triage import Fallback


@dataclass
class CompiledPart:
    """What became of a forward or a backward graph.

    Attributes:
        kind: "inference", "forward" or "backward".
        segments: How many native calls it makes.
        problem: Why all of it runs in PyTorch, if it does.
    """

    kind: str
    segments: int = 0
    kernels: list[Kernel] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    problem: str | None = None


@dataclass(eq=False)
class Compile:
    """One call of the back end. It is remembered for as long as Dynamo keeps the compiled code.

    Attributes:
        frame: Dynamo's number for the Python function, or the part after a graph break, that it traced.
        source: That function's name, file and line.
        inputs: The type and shape of each argument that is no parameter or buffer.
        owners: The models and functions that were given to `torch.compile`, and in whose call it came.
    """

    frame: int | None
    source: str
    inputs: list[str]
    owners: list[Any]
    codes: list[Any]
    parts: list[CompiledPart] = field(default_factory=list)


_numbers = itertools.count()
_compiles: weakref.WeakValueDictionary[int, Compile] = weakref.WeakValueDictionary()


def new_compile(module: torch.fx.GraphModule) -> Compile:
    frames = traceback.walk_stack(sys._getframe())
    owners = [_owner(frame.f_locals["fn"]) for frame, _ in frames if _is_entry(frame)]
    identity = CompileContext.current_compile_id()
    record = Compile(
        frame=identity and identity.frame_id,
        source=_source(),
        inputs=_inputs(module.graph),
        owners=list(map(weakref.ref, owners)),
        codes=list(map(_code, owners)),
    )
    _compiles[next(_numbers)] = record
    return record


def compiles_of(compiled: Any) -> list[Compile]:
    """The model's compiles, or those of an equal model whose compiled code Dynamo has reused for it."""
    owner = _owner(compiled)
    known = list(_compiles.values())
    own = [each for each in known if any(reference() is owner for reference in each.owners)]
    return own or [each for each in known if _code(owner) in each.codes]


def _is_entry(frame: FrameType) -> bool:
    """Whether the frame belongs to the wrapper that `torch.compile` returns."""
    is_dynamos = frame.f_globals.get("__name__") == torch._dynamo.eval_frame.__name__
    return is_dynamos and frame.f_code.co_name == "compile_wrapper"


def _owner(compiled: Any) -> Any:
    """The module or the function behind Dynamo's wrappers. A module stands for its methods too."""
    if isinstance(compiled, torch.nn.Module):
        return getattr(compiled, "_orig_mod", compiled)
    inner = inspect.unwrap(compiled, stop=lambda x: isinstance(x, torch.nn.Module) or inspect.ismethod(x))
    if isinstance(module := getattr(inner, "__self__", inner), torch.nn.Module):
        return getattr(module, "_orig_mod", module)
    return getattr(inner, "__func__", inner)


def _code(owner: Any) -> Any:
    return type(owner) if isinstance(owner, torch.nn.Module) else getattr(owner, "__code__", id(owner))


def _source() -> str:
    context = torch._guards.TracingContext.try_get()
    codes = [code for code in getattr(context, "traced_code", ()) if "torch/_dynamo" not in code.co_filename]
    return f"{codes[0].co_name} at {codes[0].co_filename}:{codes[0].co_firstlineno}" if codes else "a graph"


def _inputs(graph: torch.fx.Graph) -> list[str]:
    examples = ((node, node.meta.get("example_value")) for node in graph.find_nodes(op="placeholder"))
    return [
        f"{type_name(x.dtype)}[{', '.join(map(str, x.shape))}]"
        for node, x in examples
        if isinstance(x, torch.Tensor)
        and not node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    ]
