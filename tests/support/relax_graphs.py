"""Small Relax functions, and what `ma.compile` makes of them."""

import ml_dtypes  # noqa: F401  # It gives NumPy the name of bfloat16.
import numpy as np
import tvm
from tvm import ir, relax

import tvm_memaccess as ma
from tvm_memaccess.core.decisions import BY_A_RULE, SCHEDULE
from tvm_memaccess.graph import automatic
from tvm_memaccess.ir.nodes import calls_in, constant, nodes_in, prim_funcs

from .compiled import TARGET, TINY, scheduled


def normal(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def graph(function, *arrays, symbolic=()):
    """`main` applies the function to tensors like the arrays. Sizes in `symbolic` become variables."""
    sizes = {n: ir.Var(f"n{n}", "int64") for n in symbolic}
    types = (relax.TensorType([sizes.get(n, n) for n in a.shape], a.dtype.name) for a in arrays)
    params, builder = [relax.Var(f"x{i}", kind) for i, kind in enumerate(types)], relax.BlockBuilder()
    with builder.function("main", params):
        with builder.dataflow():
            result = function(*params)
            result = builder.emit_output(relax.Tuple(list(result)) if type(result) is tuple else result)
        builder.emit_func_output(result)
    return builder.get()


def calls(mod, options=TINY):
    """How many functions `main` calls, once its reshapes have become views."""
    mod = automatic.with_kernel_calls(options.attach(mod), TARGET)
    return sum(isinstance(call.op, tvm.ir.GlobalVar) for call in nodes_in(mod["main"].body, tvm.ir.Call))


def rules_of(mod, options=TINY):
    """The rules that schedule its functions, and the code of any other choice."""
    mod = scheduled(mod, TARGET, options)
    notes = [line.split() for _, f in prim_funcs(mod) for line in str(f.attrs.get(SCHEDULE, "")).splitlines()]
    return {words[-2] if words[0] == BY_A_RULE else words[0] for words in notes}


def assert_right(function, reference, *arrays, symbolic=(), options=TINY, tolerance=None):
    """`reference` gets NumPy arrays, with floats in float64."""
    mod = graph(function, *arrays, symbolic=symbolic)
    with np.errstate(all="ignore"):
        wanted = reference(*(a.astype("float64") if "float" in a.dtype.name else a for a in arrays))
    ma.check(mod, TARGET, *arrays, reference=lambda *_: wanted, options=options, tolerance=tolerance)
    return mod


def planned_shapes(mod):
    """The shape of each tensor that a kernel of the fused module stores, in order."""
    made = calls_in(mod["main"].body, "relax.call_tir", "relax.call_tir_inplace")
    kinds = (kind for call in made for kind in getattr(call.ty, "fields", [call.ty]))
    return [tuple(map(constant, kind.shape.values)) for kind in kinds]


def on_the_cpu(mod, arrays):
    machine = relax.VirtualMachine(relax.build(mod, "llvm"), tvm.cpu())
    results = machine["main"](*map(tvm.runtime.tensor, arrays))
    return [x.numpy() for x in ([results] if hasattr(results, "numpy") else results)]
