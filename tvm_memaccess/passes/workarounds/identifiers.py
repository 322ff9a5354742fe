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
    renamed = {
        var: ir.Var(_FOREIGN.sub("_", var.name), var.ty) for var in variables if _FOREIGN.search(var.name)
    }
    if not renamed:
        return kernel
    params = [renamed.get(param, param) for param in kernel.params]
    return tirx.PrimFunc(params, substitute(kernel.body, renamed), kernel.ret_type, kernel.attrs)
