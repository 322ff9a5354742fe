"""The function to run in a module: its parameters, and its compiled form."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax, tirx

from ..errors import MemaccessError
from ..passes.rewrite import substitute


def entry_name(mod: tvm.IRModule) -> str:
    """The function to run: the only one, or else `main`."""
    names = sorted(str(name.name_hint) for name in mod.get_global_vars())
    if len(names) != 1 and "main" not in names:
        raise MemaccessError(f"The module has the functions {names}. Name the one to run `main`.")
    return "main" if "main" in names else names[0]


def entry_of(mod: Any) -> Any:
    return mod[entry_name(mod)] if isinstance(mod, tvm.IRModule) else mod


class Signature:
    def __init__(self, mod: Any) -> None:
        self.func = entry_of(mod)
        self.params: list[ir.Var] = list(self.func.params)
        self.returns = isinstance(self.func, relax.Function)

    def missing(self, args: Sequence[Any]) -> list[tuple[ir.Var, tuple[int, ...] | None]]:
        """Check `args` against the leading parameters. Returns the others, with their shapes if known."""
        if len(args) > len(self.params) or (self.returns and len(args) < len(self.params)):
            names = ", ".join(param.name for param in self.params)
            raise MemaccessError(f"The function takes ({names}), and {len(args)} arguments were given.")
        if self.returns:
            return []
        sizes: dict[ir.Var, ir.Expr] = {}
        for param, arg in zip(self.params, args, strict=False):
            if tirx.is_buffer_var(param):
                _require_match(param, arg)
                pairs = [
                    (n, size) for n, size in zip(param.shape, arg.shape, strict=True) if type(n) is ir.Var
                ]
            else:
                pairs = [(param, arg)] if isinstance(arg, int) else []
            sizes |= {var: tirx.const(size, var.ty.dtype) for var, size in pairs}
        rest = self.params[len(args) :]
        for param in rest:
            if not tirx.is_buffer_var(param):
                raise MemaccessError(
                    f"{param.name} is not a buffer, so it must be passed, with all before it."
                )
        return [(param, _shape_of(param, sizes)) for param in rest]


class Program(Signature):
    def __init__(self, mod: Any, executable: Any) -> None:
        super().__init__(mod)
        name = str(self.func.attrs.get("global_symbol", "main"))
        self._call = (relax.VirtualMachine(executable, tvm.cuda()) if self.returns else executable)[name]

    def bind(self, args: Sequence[Any]) -> Callable[[], Any]:
        tensors = [tvm.runtime.from_dlpack(arg) if hasattr(arg, "__dlpack__") else arg for arg in args]
        return functools.partial(self._call, *tensors)

    def __call__(self, *args: Any) -> Any:
        return self.bind(args)()

    def through_host(self, *args: Any) -> Any:
        """Call it in place on NumPy arrays."""
        arrays = {id(arg): arg for arg in args if isinstance(arg, np.ndarray)}
        tensors = {key: tvm.runtime.tensor(array, tvm.cuda()) for key, array in arrays.items()}
        result = self._call(*(tensors.get(id(arg), arg) for arg in args))
        for key, array in arrays.items():
            array[...] = tensors[key].numpy()
        return result


def _shape_of(buffer: ir.Var, sizes: dict[ir.Var, ir.Expr]) -> tuple[int, ...] | None:
    shape = [tvm.sym.Analyzer().simplify(substitute(extent, sizes)) for extent in buffer.shape]
    return tuple(map(int, shape)) if all(isinstance(extent, tirx.IntImm) for extent in shape) else None


def _require_match(buffer: ir.Var, array: Any) -> None:
    shape = getattr(array, "shape", None)
    fits = shape is not None and len(shape) == len(buffer.shape) and str(array.dtype) == buffer.dtype
    if not fits or any(
        type(n) is tirx.IntImm and int(n) != m for n, m in zip(buffer.shape, array.shape, strict=True)
    ):
        given = repr(array) if shape is None else f"{array.dtype} of shape {shape}"
        wanted = ", ".join(str(extent) for extent in buffer.shape)
        raise MemaccessError(f"{buffer.name} must be {buffer.dtype} of shape ({wanted}), and is {given}.")
