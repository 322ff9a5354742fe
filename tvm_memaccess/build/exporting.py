"""Puts machine code into a library that is exported on a machine with no GPU.

There TVM keeps only the CUDA source, and would compile it when the library is loaded. That needs NVRTC,
CUDA's headers and Python on the machine that runs it.
"""

import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm
from tvm import relax

from ..core.errors import MemaccessError

Assemble = Callable[[str], bytes]

CREATE_MODULE = "ffi.Module.create.cuda"  # TVM has this function only if it has loaded CUDA's driver.
_OCTAL = [f"\\{byte:03o}" for byte in range(256)]
_LINE = 4096
_NO_EXECUTABLE_STACK = '.section .note.GNU-stack,"",%progbits'


def modules_of(module: tvm.runtime.Module, kind: str) -> list[tvm.runtime.Module]:
    """Those of that kind among the module and all that it imports."""
    imported = [each for inner in module.imports for each in modules_of(inner, kind)]
    return [module, *imported] if module.kind == kind else imported


def _sized(data: bytes) -> bytes:
    """As TVM serialises a string."""
    return struct.pack("<Q", len(data)) + data


def _with_cubins(blob: bytes, sources: list[str], assemble: Assemble) -> bytes:
    """A library holds a CUDA module as its kind, and then a string of its format, functions and code."""
    kind = _sized(b"cuda")
    end = 8
    for source in sources:
        start = blob.index(kind, end) + len(kind)
        end = start + 8 + struct.unpack_from("<Q", blob, start)[0]
        entry = blob[start + 8 : end]
        code = _sized(source.encode())
        if not entry.startswith(kind) or not entry.endswith(code):
            raise MemaccessError("Cannot export the library: TVM has serialised its CUDA in an unknown form.")
        entry = _sized(_sized(b"cubin") + entry[len(kind) : -len(code)] + _sized(assemble(source)))
        blob = blob[:start] + entry + blob[end:]
        end = start + len(entry)
    return _sized(blob[8:])


def _quoted(data: bytes) -> str:
    return '"' + "".join(map(_OCTAL.__getitem__, data)) + '"'


def _as_assembly(blob: bytes, folder: Path, is_portable: bool) -> Path:
    """A file that defines the symbol where TVM looks for modules. Unless portable, it names a second file."""
    if is_portable:
        data = [f".ascii {_quoted(blob[at : at + _LINE])}" for at in range(0, len(blob), _LINE)]
    else:
        (path := folder.resolve() / "modules.bin").write_bytes(blob)
        data = [f".incbin {_quoted(bytes(path))}"]
    name = tvm.get_global_func("runtime.ModuleImportsBlobName")()
    head = ".section .rodata", f".globl {name}", ".balign 16", f"{name}:"
    (path := folder / "modules.s").write_text("\n".join([*head, *data, _NO_EXECUTABLE_STACK, ""]))
    return path


class _Assembling:
    mod: Any
    assemble: Assemble

    def export_library(self, file_name: Any, **how: Any) -> Any:
        def pack(module: Any, _is_system: bool, _prefix: str, folder: str) -> str:
            blob = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()
            sources = [each.inspect_source("cuda") for each in modules_of(module, "cuda")]
            is_linked_later = str(file_name).endswith(".tar")
            return str(
                _as_assembly(_with_cubins(blob, sources, self.assemble), Path(folder), is_linked_later)
            )

        return self.mod.export_library(file_name, **{"fpack_imports": pack} | how)


class Executable(_Assembling, tvm.runtime.Executable):
    pass


class VMExecutable(_Assembling, relax.VMExecutable):
    pass


def exportable(executable: Any, assemble: Assemble) -> Any:
    """The same executable, whose `export_library` stores cubins. A system library keeps TVM's way."""
    if tvm.get_global_func(CREATE_MODULE, allow_missing=True) or not modules_of(executable.mod, "cuda"):
        return executable
    if any(host["__tvm_is_system_module"]() for host in modules_of(executable.mod, "llvm")):
        return executable
    result = (VMExecutable if isinstance(executable, relax.VMExecutable) else Executable)(executable.mod)
    result.assemble = assemble
    return result
