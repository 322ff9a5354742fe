"""A statement of a tile kernel, before it is lowered for a target."""

from tvm import ir

from .definition import define


def _text(arg: str | ir.StringImm) -> str:
    return str(getattr(arg, "value", arg))


# `what` is JSON, which `tile/stored.py` writes and reads along with the further operands.
TILE = define("tile", operands={"what": _text}, is_variadic=True, touches=None, in_scripts=True)
