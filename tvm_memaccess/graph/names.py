"""Gives the functions that Relax generates names that do not depend on their place in the model.

Relax numbers its tensors, so a new layer renames the buffers of all later ones. Their kernels would then
have other CUDA, and miss the cache.
"""

import re
from collections import Counter

import tvm
from tvm import ir, s_tir, tirx

from ..ir.build import block_like, mapped
from ..ir.nodes import APART, nodes_in, prim_funcs, root_annotations
from .automatic import needs_schedule


def with_plain_names(mod: tvm.IRModule) -> tvm.IRModule:
    """Renames in each private function that has no schedule, and no request that could name a buffer."""
    mod = mod.clone()
    for name, func in prim_funcs(mod):
        if APART in func.attrs and needs_schedule(func) and not root_annotations(func):
            mod[name] = _renamed(func)
    return mod


def _renamed(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Parameters become input0, input1, output0 and so on. Other buffers and blocks are numbered anew."""
    counts: Counter[str] = Counter()

    def numbered(name: str) -> str:
        stem = re.sub(r"(?<=.)_?\d+(?=_|$)", "", name)
        counts[stem] += 1
        return f"{stem}{counts[stem] - 1}"

    def block(old: s_tir.SBlock) -> s_tir.SBlock:
        return old if old.name_hint == "root" else block_like(old, name_hint=numbered(old.name_hint))

    written = {store.buffer for store in nodes_in(func.body, tirx.BufferStore)}
    stems = {x: "output" if x in written else "input" for x in func.params if tirx.is_buffer_var(x)}
    stems |= {x: x.name for x in func.body.block.alloc_buffers}
    new = {old: ir.Var(numbered(stem), old.ty) for old, stem in stems.items()}
    body = mapped(func.body, [(ir.Var, lambda var: new.get(var, var)), (s_tir.SBlock, block)])
    return tirx.PrimFunc([new.get(param, param) for param in func.params], body, func.ret_type, func.attrs)
