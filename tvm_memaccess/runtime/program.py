"""The function to run in a module: its parameters, and its compiled form."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax, tirx

from ..core.errors import MemaccessError
from ..core.options import as_module
from ..ir.build import substitute
from ..ir.nodes import constant, nodes_in
from . import gpu
from .arrays import arrays_in, map_arrays
from .work import sizes_in

_ENTRY = "memaccess.entry"  # a module's attribute


def with_entry(mod: Any, function: str | None) -> Any:
    """Marks `function` as the module's entry, and makes it callable. Returns `mod` if that is None."""
    if function is None:
        return mod
    mod = as_module(mod, None)
    names = sorted(str(name.name_hint) for name in mod.get_global_vars())
    if function not in names:
        raise MemaccessError(f"The module has no function {function!r}. It has {names}.")
    if "global_symbol" not in mod[function].attrs:
        mod[function] = mod[function].with_attr("global_symbol", function)
    if isinstance(mod[function], tirx.PrimFunc):  # Keep only it and what it calls.
        used = [mod.get_global_var(function)]
        for name in used:
            used += set(nodes_in(mod[name].body, ir.GlobalVar)).difference(used)
        mod = tvm.IRModule({name: mod[name] for name in used}, attrs=mod.attrs)
    return mod.with_attr(_ENTRY, function)


def entry_name(mod: tvm.IRModule) -> str:
    """The function to run: the one chosen, or `main`, or the only one that a caller can reach."""
    functions = {str(name.name_hint): func for name, func in mod.functions_items()}
    name = str((mod.attrs or {}).get(_ENTRY, "main"))
    if name in functions:
        return name
    graphs = {name: func for name, func in functions.items() if isinstance(func, relax.Function)}
    public = [name for name, func in (graphs or functions).items() if "global_symbol" in func.attrs]
    names = sorted(public or graphs or functions)
    if len(names) != 1:
        raise MemaccessError(
            f"The module has the functions {names}. Name the one to run `main`, or choose it with function= "
            "or --function."
        )
    return names[0]


def entry_of(mod: tvm.IRModule | tirx.PrimFunc) -> tirx.PrimFunc | relax.Function:
    return mod[entry_name(mod)] if isinstance(mod, tvm.IRModule) else mod


class Signature:
    def __init__(self, mod: tvm.IRModule | tirx.PrimFunc) -> None:
        self.func = entry_of(mod)
        self.params: list[ir.Var] = list(self.func.params)
        self.returns = isinstance(self.func, relax.Function)

    def arrays_for(self, args: Sequence[Any], cupy: Any) -> Any:
        """The library to hold the arguments: CuPy, unless one is of fp8, which it lacks."""
        kinds = (str(getattr(each, "dtype", "")) for each in (*self.params, *arrays_in(args)))
        return np if any("float8" in kind for kind in kinds) else cupy

    def completed(self, xp: Any, args: Sequence[Any]) -> list[Any]:
        """The arguments, and zeros for the buffers after them."""
        missing = self.missing(args)
        for param, shape in missing:
            if shape is None:
                problem = f"The shape of {param.name} does not follow from the arguments given"
                raise MemaccessError(f"{problem}. Pass it too.")
        return [*args, *(xp.zeros(shape, str(param.dtype)) for param, shape in missing)]

    def missing(self, args: Sequence[Any]) -> list[tuple[ir.Var, tuple[int, ...] | None]]:
        """Checks `args` against the leading parameters. Returns the others, with their shapes if known."""
        if len(args) > len(self.params) or (self.returns and len(args) < len(self.params)):
            names = ", ".join(param.name for param in self.params)
            raise MemaccessError(f"The function takes ({names}), and {len(args)} arguments were given.")
        if self.returns:
            return []
        for param, arg in zip(self.params, args, strict=False):
            if tirx.is_buffer_var(param):
                _require_match(param, arg)
        sizes = sizes_in(self.params, args)
        rest = self.params[len(args) :]
        for param in rest:
            if not tirx.is_buffer_var(param):
                problem = f"{param.name} is not a buffer"
                raise MemaccessError(f"{problem}, so it must be passed, with all before it.")
        return [(param, _shape_of(param, sizes)) for param in rest]


class Program(Signature):
    def __init__(self, mod: tvm.IRModule | tirx.PrimFunc, executable: Any) -> None:
        super().__init__(mod)
        self.name = name = str(self.func.attrs.get("global_symbol", "main"))
        self._call = (relax.VirtualMachine(executable, gpu.current()) if self.returns else executable)[name]

    def bind(self, args: Sequence[Any]) -> functools.partial[Any]:
        return functools.partial(self._call, *map_arrays(_on_the_gpu, args))

    def __call__(self, *args: Any) -> Any:
        return self.bind(args)()

    def through_host(self, *args: Any) -> Any:
        """Calls the function on GPU copies of NumPy arrays, and copies them back."""
        tensors = map_arrays(_on_the_gpu, args)
        result = self._call(*tensors)
        for array, tensor in zip(arrays_in(args), arrays_in(tensors), strict=True):
            array[...] = tensor.numpy()
        return result


def _on_the_gpu(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return tvm.runtime.tensor(array, gpu.current())
    if 0 in array.shape:  # CuPy gives an empty array strides of 0, which TVM rejects.
        return tvm.runtime.empty(array.shape, str(array.dtype), gpu.current())
    return tvm.runtime.from_dlpack(array)


def _shape_of(buffer: ir.Var, sizes: dict[ir.Var, ir.Expr]) -> tuple[int, ...] | None:
    shape = [tvm.sym.Analyzer().simplify(substitute(extent, sizes)) for extent in buffer.shape]
    return tuple(map(int, shape)) if all(isinstance(extent, tirx.IntImm) for extent in shape) else None


def _require_match(buffer: ir.Var, array: Any) -> None:
    shape = getattr(array, "shape", None)
    fits = shape is not None and len(shape) == len(buffer.shape) and str(array.dtype) == buffer.dtype
    if not fits or any(constant(n) not in (None, m) for n, m in zip(buffer.shape, array.shape, strict=True)):
        given = f"got a {type(array).__name__}" if shape is None else f"is {array.dtype} of shape {shape}"
        wanted = ", ".join(str(extent) for extent in buffer.shape)
        raise MemaccessError(f"{buffer.name} must be {buffer.dtype} of shape ({wanted}), and {given}.")
