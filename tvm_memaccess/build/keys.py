"""The keys of the cache's entries. Each is a digest of all that the entry depends on."""

import functools
import math
from pathlib import Path

import tvm
import tvm_ffi
from tvm import ir
from tvm.target import Target

from ..core.options import module_options, options_of
from ..graph.legalizations import legalized_samples
from ..ir.depth import levels_of
from ..ir.nodes import bodies_of, nodes_in, prim_funcs
from . import nvrtc
from .cache import digest

_MOST_CONSTANT_BYTES = 64 << 20
_MOST_PRINTED_LEVELS = 300  # TVM's printer overflows its stack on the deepest expressions that we take.


def is_watched() -> bool:
    """Whether a pass instrument expects to see the passes run, in this process."""
    return bool(tvm.transform.PassContext.current().instruments)


def of_graph(mod: tvm.IRModule, target: Target) -> str | None:
    """For what fusing makes of a Relax module. None if that is not to be kept."""
    tensors = (x.value for x in nodes_in(bodies_of(mod), ir.GenericConst) if hasattr(x.value, "__dlpack__"))
    if sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors) > _MOST_CONSTANT_BYTES:
        return None
    try:
        with target:
            modules = [ir.save_json(each) for each in (mod, legalized_samples(mod))]
        return digest([*modules, str(target), repr(module_options(mod)), *_surroundings()])
    except Exception:  # The build itself will say what is wrong, if anything is.
        return None


def of_unit(unit: tvm.IRModule, *more: object) -> str | None:
    """For what a module of PrimFuncs is built into. None if TVM cannot print or hash it.

    The script has the names of its variables, which reach the CUDA, and the hash what a script leaves out.
    """
    if any(levels_of(func.body) > _MOST_PRINTED_LEVELS for _, func in prim_funcs(unit)):
        return None
    try:
        parts = [
            f"{name} {options_of(func, unit)} {tvm_ffi.structural_hash(func, True)} {func.script()}"
            for name, func in prim_funcs(unit)
        ]
        return digest([*parts, *map(repr, more), *_surroundings()])
    except Exception:
        return None


def of_cubin(cuda: str, arch: str) -> str:
    return digest([cuda, _our_source(), repr(nvrtc.version()), *nvrtc.flags_for(arch)])


def _surroundings() -> list[str]:
    context = tvm.transform.PassContext.current()
    passes = context.opt_level, list(context.required_pass), list(context.disabled_pass)
    return [_our_source(), tvm.__version__, repr(passes), ir.save_json(context.config)]


@functools.cache
def _our_source() -> str:
    return digest(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
