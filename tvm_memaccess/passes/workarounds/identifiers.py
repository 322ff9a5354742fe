"""Makes each name in a kernel a C identifier, since TVM writes them into CUDA as they are."""

from __future__ import annotations

import re

from tvm import ir, tirx

from ...ir.build import substitute
from ...ir.nodes import is_kernel, nodes_in
from ..context import Context

_FOREIGN = re.compile(r"[^A-Za-z0-9_.]|^(?=\d)")  # TVM itself replaces a dot.


def identifiers(kernel: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    if not context.arch.is_cuda or not is_kernel(kernel):
        return kernel
    variables = {*kernel.params, *nodes_in(kernel.body, ir.Var)}
    renamed = {v: ir.Var(_FOREIGN.sub("_", v.name), v.ty) for v in variables if _FOREIGN.search(v.name)}
    if not renamed:
        return kernel
    params = [renamed.get(param, param) for param in kernel.params]
    return tirx.PrimFunc(params, substitute(kernel.body, renamed), kernel.ret_type, kernel.attrs)
