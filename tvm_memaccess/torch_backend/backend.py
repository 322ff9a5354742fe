"""`torch.compile(model, backend="memaccess")`. AOTAutograd gives it forward and backward graphs."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

from ..core.errors import MemaccessError, MemaccessWarning, describe
from ..core.options import Options
from .compiling import Boxed, Settings, compile_graph
from .decompositions import decompositions
from .history import Compile, CompiledPart, new_compile
from .precision import allowed_kinds, guard_flags
from .preparing import give_strides

# By mode, whether it replays CUDA graphs.
_MODES = {
    "default": False,
    "lite": False,
    "max-autotune-no-cudagraphs": False,
    "reduce-overhead": True,
    "max-autotune": True,
}


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The back end. `options` has `ma.Options`' fields, and "simulate": True to run in the CPU simulator."""
    settings = _settings(dict(options or {}), mode or "default")
    record = new_compile(graph)
    results = fx.node.map_arg(graph.graph.output_node().args[0], lambda node: node.meta.get("example_value"))
    compiler = functools.partial(_compiled, settings, record, results)
    compile_all = aot_autograd(
        inference_compiler=functools.partial(compiler, "inference"),
        fw_compiler=functools.partial(compiler, "forward"),
        bw_compiler=functools.partial(compiler, "backward"),
        decompositions=decompositions(),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
    return compile_all(graph, example_inputs)


def _settings(options: dict[str, Any], mode: str) -> Settings:
    is_simulated = bool(options.pop("simulate", False))
    if mode not in _MODES:
        raise MemaccessError(f"The back end has no mode {mode!r}. Choose one of {', '.join(_MODES)}.")
    if unknown := sorted(options.keys() - Options.__dataclass_fields__.keys()):
        raise MemaccessError(
            f'The back end has no option {unknown[0]!r}. It takes "simulate" and ma.Options\' fields.'
        )
    flagged = None if "tf32" in options else allowed_kinds()
    return Settings(Options(**options), is_simulated, _MODES[mode], flagged)


def _compiled(
    settings: Settings, record: Compile, results: Any, kind: str, module: fx.GraphModule, _inputs: Any
) -> Boxed:
    """Compiles one of AOTAutograd's graphs. `results` are the user's, as Dynamo traced them."""
    built = CompiledPart(kind)
    record.parts.append(built)
    metadata = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    try:
        if kind == "backward" or metadata is None:
            run = compile_graph(module, settings, built, fixed=(), are_inputs_guarded=False)
        else:
            if settings.tf32 is not None:
                guard_flags(module)
            give_strides(module.graph, metadata.num_mutated_inp_runtime_indices, results)
            run = compile_graph(module, settings, built, metadata.static_input_indices, True)
    except Exception as error:
        built.problem = str(error) if isinstance(error, MemaccessError) else describe(error)
        module.recompile()
        run = make_boxed_func(module)
    return _CompiledGraph(run, record, _complaint(built), settings.options.strict)


def _complaint(built: CompiledPart) -> str | None:
    if built.problem:
        return f"A graph runs in PyTorch instead. {built.problem}"
    lines = dict.fromkeys(f"  {fallback}" for fallback in built.fallbacks if not fallback.is_custom)
    heading = "Part of a graph runs in PyTorch, and the rest in our kernels:"
    return "\n".join([heading, *lines]) if lines else None


class _CompiledGraph:
    """Runs a graph. It warns or raises at the first call, since Dynamo wraps errors of compiling."""

    def __init__(self, run: Boxed, record: Compile, complaint: str | None, is_strict: bool) -> None:
        self._boxed_call = True  # It takes a list of its arguments.
        self.run = run
        self.record = record  # which lives as long as this does
        self.complaint = complaint
        self.is_strict = is_strict

    def __call__(self, args: list[Any]) -> Any:
        if complaint := self.complaint:
            if self.is_strict:
                raise MemaccessError(f"{complaint}\nTo allow that, turn off the option strict.")
            self.complaint = None
            warnings.warn(complaint, MemaccessWarning, stacklevel=2)
        return self.run(args)
