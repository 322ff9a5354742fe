"""Follows PyTorch's two flags for TF32. By default convolutions may use it, and matmuls may not."""

import torch
from torch import fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import CallFunctionNoArgsSource, GlobalSource
from torch._dynamo.symbolic_convert import InstructionTranslator

from ..graph.tf32 import CONVOLUTIONS, MATMULS


def allowed_kinds() -> tuple[str, ...]:
    """The kinds of operator in which PyTorch would now use TF32 on a GPU."""
    cudnn, cublas = torch.backends.cudnn, torch.backends.cuda.matmul
    if hasattr(cudnn, "conv"):  # From 2.9 on. Reading allow_tf32 then raises if a program has set these.
        convolves, multiplies = (each.fp32_precision == "tf32" for each in (cudnn.conv, cublas))
    else:
        convolves, multiplies = cudnn.allow_tf32, cublas.allow_tf32
    allowed = {CONVOLUTIONS: convolves and cudnn.enabled, MATMULS: multiplies}
    return tuple(kind for kind, is_allowed in allowed.items() if is_allowed)


def guard_flags(module: fx.GraphModule) -> None:
    """Has Dynamo compile float32 convolutions again if a flag changes. By itself it watches only cuBLAS's."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    convolutions = (
        x for graph in graphs for x in graph.nodes if x.target is torch.ops.aten.convolution.default
    )
    if any(node.meta["val"].dtype == torch.float32 for node in convolutions):
        name = InstructionTranslator.current_tx().output.install_global_by_id("tf32_kinds", allowed_kinds)
        install_guard(CallFunctionNoArgsSource(GlobalSource(name)).make_guard(GuardBuilder.EQUALS_MATCH))
