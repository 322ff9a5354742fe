"""A chain of GEMVs whose weights exceed L2. A part of each weight stays there from one run to the next.

tvm-memaccess explain schedules/gemv_chain.py
"""

import numpy as np
from tvm import relax, te

import tvm_memaccess as ma

WIDTHS = (256, 512, 256)
TARGET = {"kind": "cuda", "arch": "sm_90"}


def layer(w, x):
    k = te.reduce_axis((0, w.shape[1]), "k")
    total = te.compute(w.shape[:1], lambda i: te.sum(w[i, k].astype("float32") * x[k].astype("float32"), k))
    return te.compute(total.shape, lambda i: total[i].astype("float16"), name="Y")


def shapes(widths):
    return {"x": widths[:1]} | {f"W{i}": (n, widths[i]) for i, n in enumerate(widths[1:])}


def chain(widths=WIDTHS):
    x, *weights = params = [
        relax.Var(name, relax.TensorType(s, "float16")) for name, s in shapes(widths).items()
    ]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        with builder.dataflow():
            for w in weights:
                x = builder.emit_te(layer, w, x)
            x = builder.emit_output(x)
        builder.emit_func_output(x)
    return builder.get()


main = ma.keep_in_l2(chain(), TARGET, ["W0", "W1"], budget=200_000)


def inputs(widths=WIDTHS, xp=np):
    rng = xp.random.default_rng(0)
    x, *weights = (rng.standard_normal(shape, dtype=np.float32) for shape in shapes(widths).values())
    return [x.astype("float16"), *((w / w.shape[1] ** 0.5).astype("float16") for w in weights)]


def reference(x, *weights):
    for w in weights:
        x = (w.astype("float32") @ x.astype("float32")).astype("float16")
    return x
