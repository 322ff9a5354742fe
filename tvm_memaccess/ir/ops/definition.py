"""`OpDef`, the one description of an IR operation, and the table that holds them all."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

from tvm import ir, tirx

from ...core.arch import Arch, Feature
from ...core.errors import MemaccessError
from ...core.policy import Policy, decode, encode
from ..build import ramp
from ..nodes import name_of

PREFIX = "tirx.memaccess."
_READS_STATE, _OPAQUE = 2, 3  # TVM's codes for a call's effect
TABLE: dict[str, OpDef] = {}

Operands = SimpleNamespace  # by name, as their readers give them; `rest` has any further ones
Reader = Callable[[Any], Any]  # checks an operand, given as IR or as a Python value, or raises ValueError


class Touch(NamedTuple):
    """A "read", "write" or "atomic" of `size` bytes at a pointer. A read may instead be a load expression.

    It is `collective` if the warp makes it together, so that any lane may touch any other lane's bytes.
    """

    kind: str
    at: ir.Expr
    size: int = 0
    collective: bool = False


@dataclass(frozen=True, kw_only=True)
class OpDef:
    """Describes one IR operation for the parser, the analysis, the code generator and the report.

    Attributes:
        operands: The name and the reader of each. More expressions may follow if it `is_variadic`.
        touches: The memory that a call accesses, from which barriers are placed. None means that this
            cannot be said, and a kernel that has the operation is treated as synchronised by hand.
        result: Gives the dtype of a call.
        ptx: The call as CUDA. Its operands also carry `dtype` and `arch`. None if passes remove it first.
        sass: Maps a prefix of its PTX to a regular expression for the SASS, which the report searches for.
        needs: On a target that lacks this, compiling raises, unless there is a `fallback`: "hint" drops
            the call and reports that, and "drop" only drops it.
        in_scripts: Scripts can call it as `T.memaccess.<name>`. Its operands are then a stored format.
        in_stock_tvm: TVM's own pipeline can compile it too.
        is_marker: It stands around an ordinary load or stored value, and is vectorised with that.
        on_host: What it becomes outside a CUDA kernel. By default that is an error.
    """

    operands: Mapping[str, Reader]
    touches: Callable[[Operands], list[Touch]] | None
    is_variadic: bool = False
    result: Callable[[Operands], Any] = lambda _: "int32"
    ptx: Callable[[Operands], ir.Expr] | None = None
    sass: Mapping[str, str] = field(default_factory=dict)
    needs: Feature | None = None
    fallback: Literal["hint", "drop"] | None = None
    in_scripts: bool = False
    in_stock_tvm: bool = False
    is_marker: bool = False
    on_host: Callable[[ir.Call], ir.Expr] | None = None


def define(word: str, **fields: Any) -> str:
    """Adds an `OpDef` to the table and registers it with TVM. Returns the operation's name."""
    name = PREFIX + word
    TABLE[name] = op = OpDef(**fields)
    ir.register_op_attr(name, "TCallEffectKind", _READS_STATE if op.is_marker else _OPAQUE)
    ir.register_op_attr(name, "TVectorizable", op.is_marker)
    ir.register_op_attr(name, "TScriptPrinterName", name.removeprefix("tirx."))
    tirx.register_intrin_lowering(name, "default", f=op.on_host or needs_our_pipeline)
    tirx.register_intrin_lowering(name, "cuda", f=emitted if op.in_stock_tvm else needs_our_pipeline)
    return name


def needs_our_pipeline(call: ir.Call) -> ir.Expr:
    raise MemaccessError(
        "This function uses intrinsics of tvm-memaccess, which TVM's default pipeline cannot lower. "
        'Pass tir_pipeline="memaccess" to tvm.compile, or call ma.compile.'
    )


def definition_of(node: ir.Expr | tirx.Stmt) -> OpDef | None:
    return TABLE.get(name_of(node) or "")


def operands_of(name: str, args: Sequence[Any]) -> Operands:
    """A call's operands by name. Each is checked, since a saved module may have been edited."""
    readers, args = TABLE[name].operands, list(args)
    rest = args[len(readers) :] if TABLE[name].is_variadic else []
    try:
        pairs = zip(readers.items(), args[: len(args) - len(rest)], strict=True)
        return Operands(**{key: read(arg) for (key, read), arg in pairs}, rest=list(map(expression, rest)))
    except ValueError as error:
        wanted = f"T.{name.removeprefix('tirx.')}({', '.join(readers)})"
        raise MemaccessError(f"Cannot read a call of {wanted}: {error}. Correct its arguments.") from None


def call(name: str, *args: Any, dtype: Any = None) -> ir.Call:
    """A call of one of our operations. Arguments may be expressions, policies or Python values."""
    operands = operands_of(name, args)
    *named, rest = vars(operands).values()
    return ir.Call(name, [*map(_in_ir, named), *rest], ret_ty=dtype or TABLE[name].result(operands))


def statement(name: str, *args: Any) -> tirx.Stmt:
    return tirx.Evaluate(call(name, *args))


def emitted(node: ir.Call, arch: Arch | None = None) -> ir.Expr:
    """The call of the CUDA helper for one of our instructions. Any other call stays as it is."""
    if not (op := definition_of(node)) or not op.ptx:
        return node
    return op.ptx(Operands(**vars(operands_of(node.op.name, node.args)), dtype=node.ty.dtype, arch=arch))


def _in_ir(value: Any) -> ir.Expr:
    if isinstance(value, Policy | str):
        return ir.StringImm(encode(value) if isinstance(value, Policy) else value)
    return tirx.const(value) if isinstance(value, int) else value


def _in_python(arg: Any) -> Any:
    return arg.value if isinstance(arg, ir.StringImm | tirx.IntImm) else arg


def nothing(_: Operands) -> list[Touch]:
    return []


def expression(arg: Any) -> ir.Expr:
    """Reads any expression. The script parser passes `a == b` as a wrapper, and a vector as a region."""
    if isinstance(arg, int | float):
        return tirx.const(arg)
    if not hasattr(arg, "region"):
        return arg.asobject() if hasattr(arg, "asobject") else arg
    *outer, last = arg.region
    return tirx.BufferLoad(arg.source, [*(span.min for span in outer), ramp(last.min, int(last.extent))])


def count(arg: Any) -> int:
    number = _in_python(arg)
    if type(number) is not int or number < 0:
        raise ValueError(f"{arg} is not a constant of at least 0")
    return number


def flag(arg: Any) -> bool:
    return bool(_in_python(arg))


def cache_policy(arg: Any) -> Policy:
    return arg if isinstance(arg, Policy) else decode(str(_in_python(arg)))


def one_of(*choices: str | int) -> Reader:
    def read(arg: Any) -> Any:
        value = _in_python(arg)
        if not isinstance(value, str | int) or value not in choices:
            raise ValueError(f"{value!r} is not one of {list(choices)}")
        return value

    return read
