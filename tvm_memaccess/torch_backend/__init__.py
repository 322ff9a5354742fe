"""Models from PyTorch. Only the modules in here import torch, and only when they are used."""

from typing import Any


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
