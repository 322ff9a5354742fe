"""Models from PyTorch, and kernels for it. Only the modules in here import torch, and only on use."""

from typing import Any

from ..core.options import Options


def from_torch(model: Any, /, *inputs: Any, dynamic_shapes: Any = None, **keyword_inputs: Any) -> Any:
    """A torch module or function as a Relax module, for inputs of these shapes and types. It needs no GPU.

    Its `main` takes the input tensors, first the positional ones and then the others in the order given.
    It has the weights as constants, and returns one tensor or a tuple of them.

    Args:
        dynamic_shapes: The axes that are to be symbolic, as `torch.export.export` takes them. Kernels are
            planned for the sizes that `inputs` have.
    """
    from .exporting import as_relax, exported

    return as_relax(exported(model, inputs, keyword_inputs, dynamic_shapes))


def torch_op(func: Any, /, *, inputs: int | None = None, options: Options | None = None) -> Any:
    """A PyTorch custom operator that runs a PrimFunc, a module or a schedule.

    It takes the function's leading parameters, and returns new tensors for the buffers after them. Those
    start as zeros if the function reads them. On a GPU it runs on PyTorch's current stream, and on CPU
    tensors in the simulator. For gradients, call its `register_autograd`.

    Args:
        inputs: How many parameters it takes. By default, all up to the last that the function does not store
            to. One that the function writes is updated in place.
    """
    from .custom_ops import custom_op

    return custom_op(func, inputs, options)
