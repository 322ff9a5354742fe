"""Writes a transposed convolution as an ordinary one, whose channels are then spread over the pixels.

TVM puts zeros between the input's pixels instead, so a stride of 2 in two dimensions multiplies three zeros
for each number. Here, each position within a stride gets channels of its own, with only the taps that reach
it.
"""

import math
from typing import Any

from tvm import ir, relax, te, tirx

from ..ir.nodes import constant, name_of, nodes_in

TRANSPOSED = {f"relax.nn.conv{rank}d_transpose": rank for rank in (1, 2, 3)}
_SETTINGS = "strides", "padding", "output_padding", "dilation", "groups"
_LAYOUTS = "data_layout", "kernel_layout", "out_layout"


def with_narrow_results(func: relax.Function) -> relax.Function:
    """Folds a cast to 16 bits into the transposed convolution before it. The sums stay in float32."""
    x, w = relax.dpl.wildcard(), relax.dpl.wildcard()
    for name in TRANSPOSED.keys() & set(map(name_of, nodes_in(func.body, ir.Call))):
        wide = relax.dpl.is_op(name)(x, w)

        def rounded(cast: ir.Call, found: Any, wide: relax.dpl.DFPattern = wide) -> ir.Expr:
            call = found[wide]
            dtype = cast.ty.dtype.dtype
            if dtype != found[x].ty.dtype.dtype or dtype.bits != 16 or call.ty.dtype.dtype != "float32":
                return cast
            settings = {key: getattr(call.attrs, key) for key in _SETTINGS + _LAYOUTS}
            convolve = getattr(relax.op.nn, call.op.name.rpartition(".")[2])
            return convolve(*call.args, **settings, out_dtype=dtype)

        func = relax.dpl.rewrite_call(relax.dpl.is_op("relax.astype")(wide), rounded, func)
    return func


def as_convolution(builder: relax.BlockBuilder, call: ir.Call, result: ir.Type, rank: int) -> ir.Expr:
    """Rewrites the call, unless it has symbolic pixels or channels, or a layout in blocks."""
    attrs = call.attrs
    pixels = "DHW"[-rank:]
    layouts = [str(getattr(attrs, key)) for key in _LAYOUTS]
    wanted = [f"NC{pixels}", f"IO{pixels}", f"NC{pixels}"]
    types = [*(x.ty for x in call.args), result]
    shapes: list[Any] = [getattr(getattr(ty, "shape", None), "values", None) for ty in types]
    if None in shapes or any(sorted(a) != sorted(b) for a, b in zip(layouts, wanted, strict=True)):
        return call
    orders = [[layout.index(axis) for axis in axes] for layout, axes in zip(layouts, wanted, strict=True)]
    image, kernel, output = ([shape[i] for i in order] for shape, order in zip(shapes, orders, strict=True))
    if not all(map(constant, [*image[1:], *kernel, *output[1:]])):
        return call
    strides = list(map(int, attrs.strides))
    dilations = list(map(int, attrs.dilation))
    groups = int(attrs.groups)
    reach = [(int(n) - 1) * d + 1 for n, d in zip(kernel[2:], dilations, strict=True)]
    taps = [-(-n // s) for n, s in zip(reach, strides, strict=True)]
    phases = math.prod(strides)
    cropped = list(map(int, attrs.padding))[:rank]
    skipped = [min(p // s, t - 1) for p, s, t in zip(cropped, strides, taps, strict=True)]
    ends = [
        (int(n) - 1 + p) // s + 1 - int(m)
        for n, p, s, m in zip(output[2:], cropped, strides, image[2:], strict=True)
    ]
    inputs, outputs = int(kernel[0]) // groups, int(kernel[1])

    def weights(w: te.Tensor) -> te.Tensor:
        def element(*at: ir.Expr) -> ir.Expr:
            channel, phase = at[0] // phases, at[0] % phases
            inside = []
            places: list[ir.Expr] = []
            for axis in reversed(range(rank)):
                tap = phase % strides[axis] + strides[axis] * (taps[axis] - 1 - at[2 + axis])
                if reach[axis] % strides[axis]:
                    inside.append(tap < reach[axis])
                if dilations[axis] > 1:
                    inside.append((tap % dilations[axis]).equal(0))
                places.insert(0, tap // dilations[axis])
                phase //= strides[axis]
            value = w(channel // outputs * inputs + at[1], channel % outputs, *places)
            return tirx.if_then_else(tirx.all(*inside), value, tirx.const(0, w.dtype)) if inside else value

        shape = [tirx.const(n, "int64") for n in (groups * outputs * phases, inputs, *taps)]
        return te.compute(shape, element, "phases")

    def spread(y: te.Tensor) -> te.Tensor:
        def element(*at: ir.Expr) -> ir.Expr:
            channel = at[1]
            places = []
            for i, p, s, skip in zip(at[2:], cropped, strides, skipped, strict=True):
                channel = channel * s + (i + p) % s
                places.append((i + p) // s - skip)
            return y(at[0], channel, *places)

        return te.compute(output, element, "spread")

    def permuted(x: ir.Expr, order: list[int]) -> ir.Expr:
        return x if order == sorted(order) else builder.emit(relax.op.permute_dims(x, order))

    padding = [*(t - 1 - skip for t, skip in zip(taps, skipped, strict=True)), *(max(end, 0) for end in ends)]
    x, w = map(permuted, call.args, orders)
    w = builder.emit_te(weights, w, primfunc_name_hint="phases")
    convolve = getattr(relax.op.nn, f"conv{rank}d")
    y = builder.emit(convolve(x, w, padding=padding, groups=groups, out_dtype=str(result.dtype.dtype)))
    y = builder.emit_te(spread, y, primfunc_name_hint="spread")
    return permuted(y, [wanted[2].index(axis) for axis in layouts[2]])
