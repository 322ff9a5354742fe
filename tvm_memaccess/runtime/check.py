"""`ma.check`: compares a module's results with a reference, on a GPU or in the simulator."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..build import driver
from ..core.arch import as_target
from ..core.errors import CheckError, MemaccessError
from ..core.options import Options
from . import gpu
from .arrays import private_copies, to_array
from .program import Program, Signature, with_entry
from .simulate import simulate

_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 4e-2}


def check(
    mod: Any,
    target: Any,
    *args: Any,
    reference: Callable[..., Any],
    function: str | None = None,
    tolerance: float | None = None,
    options: Options | None = None,
) -> None:
    """Run what `ma.compile` builds on the GPU, and raise `ma.CheckError` unless it matches `reference`.

    Without a GPU it runs `ma.simulate` instead, and says so on stderr.

    Buffers after `args` are allocated and poisoned, so an element that is never written fails. Arguments
    that `reference` gives no value for must come back unchanged. The caller's arrays are not modified.

    Args:
        args: The leading arguments: numbers, and CuPy, NumPy, torch or TVM arrays. Relax also takes shapes
            and lists. It runs on the GPU that holds them.
        reference: Takes `args` as CuPy arrays, or as NumPy's without a GPU or with fp8. Returns the final
            value of the last parameter, or a tuple for the last few; for Relax, what `main` returns.
        function: The one to run. By default `main`, or the module's only public function.
        tolerance: A float may be off by this much of its own size plus the array's root mean square.
            By default 1e-9 for float64, 1e-4 for float32, 1e-2 for float16 and 4e-2 for bfloat16.
            Under `Options(tf32=True)`, float32 gets float16's. Integers must be exact.
    """
    mod = with_entry(mod, function)
    target = as_target(target)
    judge = functools.partial(_judge, args=args, reference=reference, tolerance=tolerance)
    if tolerance is None and isinstance(options, Options) and options.tf32:
        judge = functools.partial(judge, of_float32=_TOLERANCES["float16"])
    if reason := gpu.why_no_gpu():
        print(f"ma.check runs in the simulator, because {reason}.", file=sys.stderr)
        run = functools.partial(simulate, mod, target, options=options)
        judge(np, Signature(mod), run)
        return
    with gpu.holding(args, "ma.check"):
        program = Program(mod, driver.compile_for(mod, target, options, gpu.instead_of(target)))
        xp = program.arrays_for(args, gpu.require_cupy("ma.check"))
        judge(xp, program, program.through_host if xp is np else program)


def _judge(
    xp: Any,
    program: Signature,
    run: Callable[..., Any],
    args: Sequence[Any],
    reference: Callable[..., Any],
    tolerance: float | None,
    of_float32: float | None = None,
) -> None:
    given = private_copies(xp, args)
    missing = program.missing(given)
    wanted = _arrays(xp, reference(*private_copies(xp, args)))
    if program.returns:
        results = _arrays(xp, run(*given))
        if len(results) != len(wanted):
            raise MemaccessError(
                f"The function returns {len(results)} arrays, and the reference {len(wanted)}."
            )
        expected = [(f"result {i}", *pair) for i, pair in enumerate(zip(results, wanted, strict=True))]
    else:
        if not len(missing) <= len(wanted) <= len(program.params):
            raise MemaccessError(
                f"The reference returns {len(wanted)} arrays, but {len(missing)} of the function's "
                f"{len(program.params)} parameters were not passed. Return one for each of those."
            )
        for (param, shape), value in zip(missing, wanted[len(wanted) - len(missing) :], strict=True):
            _require_shape(param.name, shape or value.shape, value)
            given.append(_poison(xp, value.astype(str(param.dtype))))
        run(*given)
        names = [param.name for param in program.params]
        outputs = given[-len(wanted) :]
        expected = list(zip(names[-len(wanted) :], outputs, wanted, strict=True))
        for name, now, before in zip(names, given, args, strict=False):
            if isinstance(now, xp.ndarray) and not any(now is output for output in outputs):
                compare(xp, f"{name}, which the reference leaves unchanged", now, to_array(xp, before), 0)
    for name, got, value in expected:
        _require_shape(name, got.shape, value)
        compare(xp, name, got, value, of_float32 if of_float32 and got.dtype == "float32" else tolerance)


def _arrays(xp: Any, values: Any) -> list[Any]:
    if values is None:
        raise MemaccessError("The reference returned None. Return the values that the outputs should hold.")
    single = hasattr(values, "shape") or not hasattr(values, "__len__")
    return [to_array(xp, values)] if single else [array for value in values for array in _arrays(xp, value)]


def _require_shape(name: str, shape: tuple[int, ...], value: Any) -> None:
    if value.shape != shape:
        raise MemaccessError(f"{name} has the shape {shape}, and the reference gives it {value.shape}.")


def _poison(xp: Any, wanted: Any) -> Any:
    """An array that differs from `wanted` everywhere."""
    if wanted.dtype.kind in "iub":
        return xp.array(xp.invert(wanted), order="C")
    return xp.where(xp.isnan(wanted.astype("float32")), 1.0, xp.nan).astype(wanted.dtype, order="C")


def compare(xp: Any, name: str, got: Any, wanted: Any, tolerance: float | None) -> None:
    tolerance = _TOLERANCES.get(str(got.dtype), 0) if tolerance is None else tolerance
    if got.dtype.kind in "iub":
        wrong = got != wanted
    else:
        exact = "float64" if got.dtype.itemsize == 8 else "float32"
        got, wanted = got.astype(exact), wanted.astype(exact)
        finite = xp.where(xp.isfinite(wanted), wanted, 0).astype("float64")
        most = float(xp.abs(finite).max()) if tolerance and wanted.size else 0  # Its square may overflow.
        scale = most * float(xp.sqrt(xp.mean((finite / most) ** 2))) if most else 0
        wrong = ~xp.isclose(got, wanted, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    if count := int(wrong.sum()):
        at = tuple(int(i) for i in xp.argwhere(wrong)[0]) if wrong.ndim else ()
        raise CheckError(
            f"{name}: {count} of {wrong.size} values are wrong. The first, at {list(at)}, is {got[at]} "
            f"and should be {wanted[at]}."
        )
