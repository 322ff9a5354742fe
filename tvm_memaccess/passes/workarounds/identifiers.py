"""Makes each name in a kernel a C identifier, since TVM writes them into CUDA as they are."""

import re
import zlib
from dataclasses import dataclass

from tvm import ir, tirx

from ...ir.build import substitute
from ...ir.nodes import allocated_in, attributes_in, defined_in, has_kernels, is_kernel
from ..context import Context

_SYMBOL = "global_symbol"
_FOREIGN = re.compile(r"[^A-Za-z0-9_.]|^(?=\d)")  # TVM itself replaces a dot.
# What C++ or CUDA has a use for, besides the keywords of C that TVM avoids.
TAKEN = re.compile(
    "alignas|alignof|and|and_eq|asm|auto|bitand|bitor|bool|catch|class|compl|const|const_cast|constexpr"
    "|decltype|delete|dynamic_cast|explicit|export|false|friend|inline|mutable|namespace|new|noexcept|not"
    "|not_eq|nullptr|operator|or|or_eq|private|protected|public|reinterpret_cast|signed|sizeof|static"
    "|static_assert|static_cast|template|this|thread_local|throw|true|try|typeid|typename|using|virtual"
    "|volatile|wchar_t|xor|xor_eq|blockDim|blockIdx|gridDim|threadIdx|warpSize|INFINITY|NULL|max|min"
    r"|(half|u?char|u?short|u?int|u?longlong|float|double|nv_bfloat16)\d?|u?int\d+_t|ma_\w+"
)


@dataclass(frozen=True)
class Symbol:
    """The host function's own name, while it has another. Empty if it has kept it."""

    name: str


def kernel_prefix(name: str) -> str:
    """What the names of a function's kernels start with. Different functions' differ."""
    plain = re.sub(r"[^A-Za-z0-9_]|^(?=\d)", "_", name)
    return name if plain == name else f"{plain}_{zlib.crc32(name.encode()):08x}"


def name_kernels(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Runs just before TVM splits off the kernels, which it names after the function."""
    name = str(func.attrs.get(_SYMBOL, ""))
    is_renamed = context.arch.is_cuda and kernel_prefix(name) != name and has_kernels(func.body)
    context.put(Symbol(name if is_renamed else ""))
    return func.with_attr(_SYMBOL, kernel_prefix(name)) if is_renamed else func


def restore_name(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    name = context.get(Symbol).name
    return func.with_attr(_SYMBOL, name) if name and not is_kernel(func) else func


def identifiers(kernel: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    if not is_kernel(kernel):
        return kernel
    launched = [launch.node.var for launch in attributes_in(kernel.body, "thread_extent")]
    names = {var: _identifier(var.name) for var in [*kernel.params, *launched, *defined_in(kernel.body)]}
    if later := re.search(r"_kernel(_\d+)$", str(kernel.attrs.get(_SYMBOL, ""))):
        # Dynamic shared memory is `extern`, so one name cannot have two types in a function's kernels.
        dynamic = (x for x in allocated_in(kernel.body) if x.scope() == "shared.dyn" and x.dtype != "uint8")
        names |= {buffer: names[buffer] + later[1] for buffer in dynamic}
    renamed = {var: ir.Var(name, var.ty) for var, name in names.items() if name != var.name}
    if not renamed:
        return kernel
    params = [renamed.get(param, param) for param in kernel.params]
    return tirx.PrimFunc(params, substitute(kernel.body, renamed), kernel.ret_type, kernel.attrs)


def _identifier(name: str) -> str:
    return f"{name}_" if TAKEN.fullmatch(name) else _FOREIGN.sub("_", name)
