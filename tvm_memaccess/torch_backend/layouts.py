"""How a tensor's strides lay it out in memory. Nothing here adds a guard on a symbolic size."""

from collections.abc import Sequence

import sympy
import torch

from .sizes import Size, expression_of

Layout = tuple[tuple[int, ...], tuple[int, ...]]  # a tensor's shape and strides


def is_empty(tensor: torch.Tensor) -> bool:
    return any(expression_of(n) == 0 for n in tensor.shape)


def dense_order(tensor: torch.Tensor) -> list[int] | None:
    """The tensor's axes from the longest stride to the shortest, or None if it has gaps or overlaps."""
    sizes, strides = ([expression_of(n) for n in each] for each in (tensor.shape, tensor.stride()))
    pending = [dim for dim, size in enumerate(sizes) if size != 1]
    found: list[int] = []
    step = sympy.Integer(1)
    while pending:
        dim = next((dim for dim in pending if _are_equal(strides[dim], step)), None)
        if dim is None:
            return None
        pending.remove(dim)
        found.insert(0, dim)
        step *= sizes[dim]
    order = iter(found)
    return [dim if size == 1 else next(order) for dim, size in enumerate(sizes)]


def _are_equal(a: sympy.Expr, b: sympy.Expr) -> bool:
    """Compares strides, in which PyTorch writes a size that may be 0 as `Max(1, size)`."""

    def is_clamped(x: sympy.Expr) -> bool:
        return x.func.__name__ == "Max" and x.args[0] == 1

    def unclamped(expr: sympy.Expr) -> sympy.Expr:
        return expr.replace(is_clamped, lambda x: x.func(*x.args[1:]))

    return bool(a == b or sympy.expand(unclamped(a) - unclamped(b)) == 0)


def have_same_layout(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors of one shape have the same stride along each axis that has several elements."""
    axes = zip(a.shape, a.stride(), b.stride(), strict=True)
    long = ((i, j) for n, i, j in axes if expression_of(n) not in (0, 1))
    return all(_are_equal(expression_of(i), expression_of(j)) for i, j in long)


def have_same_shape(a: torch.Tensor, b: torch.Tensor) -> bool:
    return list(map(expression_of, a.shape)) == list(map(expression_of, b.shape))


def span_of(shape: Sequence[Size], strides: Sequence[Size]) -> Size:
    """The number of elements from a tensor's first to its last."""
    return sum(((n - 1) * stride for n, stride in zip(shape, strides, strict=True)), 1)


def laid_out(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Copies the tensor into the layout's strides, which may repeat elements. A lazy negation stays lazy."""
    shape, strides = layout
    if tensor.is_neg():
        return torch._neg_view(laid_out(torch._neg_view(tensor), layout))
    copy = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[once].copy_(tensor[once])
    return copy
