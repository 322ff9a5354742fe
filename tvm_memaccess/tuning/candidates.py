"""What `ma.tune` tries on one function, and on which data."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, tirx

from ..build import driver
from ..build.kernel import Goal
from ..core.choices import KEY, STOCK, VALUES, Choice
from ..core.errors import MemaccessError, MemaccessWarning
from ..core.records import MARGIN
from ..ir.build import substitute
from ..ir.nodes import nodes_in
from ..simulator.values import numpy_type


def module_for(func: tirx.PrimFunc, choice: Choice) -> tvm.IRModule:
    return tvm.IRModule({"main": func.with_attr({KEY: choice.encode(), "global_symbol": "main"})})


class Candidates:
    def __init__(self, func: tirx.PrimFunc, target: Any) -> None:
        self.func = func
        self.target = target
        self._seen: set[int] = set()

    def first(self) -> list[Choice]:
        """Stock, the default, and each single change to the default."""
        singles = (Choice(**{name: value}) for name, values in VALUES.items() for value in values)
        return self._distinct([STOCK, Choice(), *singles])

    def combined(self, seconds: Mapping[Choice, float]) -> list[Choice]:
        """Combinations of the single changes that were faster, added one by one from the best."""
        base = seconds.get(Choice(), seconds.get(STOCK, 0))
        singles = (choice for choice in sorted(seconds, key=seconds.__getitem__) if len(choice.settings) == 1)
        wins = [choice for choice in singles if seconds[choice] * MARGIN < base]
        sums = wins[:1]
        for win in wins[1:]:
            sums.append(replace(win, **sums[-1].settings))
        return self._distinct(sums[1:])

    def _distinct(self, choices: Iterable[Choice]) -> list[Choice]:
        """The choices whose code differs from that of every choice tried so far."""
        found = []
        for choice in choices:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", MemaccessWarning)
                try:
                    _, (built,) = driver.build(module_for(self.func, choice), Goal(self.target))
                except MemaccessError:
                    if choice == Choice():
                        raise
                    continue  # It cannot honour a request of the user's.
            kernels = [f.body for f in built.lowered.functions.values()]
            code = hash(tuple(sorted(tvm_ffi.structural_hash(body, map_free_vars=True) for body in kernels)))
            if code not in self._seen:
                found.append(choice)
                self._seen.add(code)
        return found


def random_arguments(name: str, func: tirx.PrimFunc, sizes: Mapping[str, Any]) -> Callable[[], list[Any]]:
    """A function that draws random arguments. Signed integers are 0 or 1, since they may be indices."""
    shapes = [list(param.shape) if tirx.is_buffer_var(param) else [param] for param in func.params]
    symbols = dict.fromkeys(nodes_in(shapes, ir.Var))
    if missing := sorted({var.name for var in symbols} - sizes.keys()):
        example = f"--size {missing[0]}=1024 or sizes={{'{missing[0]}': 1024}}"
        raise MemaccessError(f"{name} needs a value for {', '.join(missing)}. Give one, as in {example}.")
    values = {var: tirx.const(sizes[var.name], var.ty.dtype) for var in symbols}
    rng = np.random.default_rng(0)

    def draw(buffer: ir.Var) -> Any:
        shape = [int(tvm.sym.Analyzer().simplify(substitute(n, values))) for n in buffer.shape]
        dtype = np.dtype(numpy_type(buffer.dtype))
        if dtype.kind not in "iub":
            return np.asarray(rng.standard_normal(shape, np.float32)).astype(dtype)
        most = np.iinfo(dtype).max if dtype.kind == "u" else 1
        return np.asarray(rng.integers(0, most, shape, dtype, endpoint=True))

    return lambda: [draw(param) if tirx.is_buffer_var(param) else sizes[param.name] for param in func.params]
