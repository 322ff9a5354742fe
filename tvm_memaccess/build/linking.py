"""Makes an executable of built functions. TVM compiles their host code, and gets their cubins as they are."""

import functools
import json
from collections.abc import Iterable
from typing import Any

import tvm
from tvm import ir, tirx
from tvm.target import Target
from tvm.tirx.build import codegen_build, split_host_device_mods

from ..core.errors import MemaccessError
from ..graph.automatic import is_relax
from ..graph.schedules import Unassembled
from ..ir.nodes import prim_funcs
from ..passes.lowering import finished_kernels, is_on_host
from . import nvrtc
from .cache import Cache
from .environment import assembling_through, has_own_assembler
from .exporting import CREATE_MODULE, exportable, modules_of
from .kernel import Built, cubin_of, cuda_of

_LINKING = "memaccess.linking"  # the TIR pipeline for host functions that are lowered already


def joined(modules: Iterable[tvm.IRModule], like: tvm.IRModule | None = None) -> tvm.IRModule:
    """One module with the functions of all, and the attributes of `like`."""
    functions = {name: func for mod in modules for name, func in mod.functions_items()}
    if like is None:
        return tvm.IRModule(functions)
    return tvm.IRModule(functions, attrs=like.attrs, global_infos=like.global_infos)


def kernels_of(builts: list[Built]) -> tvm.IRModule:
    return joined(finished_kernels(b.lowered) if b.kernels is None else b.kernels for b in builts)


def linked(mod: tvm.IRModule, builts: list[Built], target: Target, gpu: Target) -> Any:
    """What `tvm.compile` returns for a module of finished Relax functions and of these PrimFuncs.

    Args:
        gpu: What the kernels are assembled for.
    """
    hosts = joined([tirx.transform.Filter(is_on_host)(built.lowered) for built in builts], like=mod)
    if is_relax(mod):
        own = {var.name_hint: var for var in mod.get_global_vars()}  # Relax's calls hold these.
        graphs = {var: func for var, func in mod.functions_items() if not isinstance(func, tirx.PrimFunc)}
        functions = {own.get(var.name_hint, var): func for var, func in hosts.functions_items()}
        hosts = tvm.IRModule(graphs | functions, attrs=mod.attrs, global_infos=mod.global_infos)
    executable = tvm.compile(hosts, target, relax_pipeline=None, tir_pipeline=_LINKING)
    arch = str(gpu.attrs.get("arch"))
    assemble = functools.partial(_cubin, arch=arch)
    if (kernels := kernels_of(builts)).functions:
        library, *_ = modules_of(executable.mod, "llvm") + modules_of(executable.mod, "c")
        with gpu:  # TVM's hook gives NVRTC the current target's architecture, or GPU 0's.
            for module in _device_modules(kernels, builts, assemble):
                library.import_module(module)
    if not nvrtc.knows(arch):
        return executable
    if not any(built.cubin for built in builts) and not tvm.get_global_func(CREATE_MODULE, True):
        for module in modules_of(executable.mod, "cuda"):  # Only to find errors.
            assemble(module.inspect_source("cuda"))
    return exportable(executable, assemble)


def _cubin(cuda: str, arch: str) -> bytes:
    try:
        return cubin_of(cuda, arch, Cache.configured())
    except Unassembled as error:
        raise MemaccessError(str(error)) from error


def _device_modules(kernels: tvm.IRModule, builts: list[Built], assemble: Any) -> list[tvm.runtime.Module]:
    """With a GPU, a module for each unit's cubin. Without one, TVM keeps only the source of all kernels."""
    by_target = split_host_device_mods(kernels)[1]
    create = tvm.get_global_func(CREATE_MODULE, allow_missing=True)
    assembled = [built for built in builts if built.cubin]
    if create and assembled and len(by_target) == 1:
        sources = [cuda_of(kernels)] + [""] * (len(assembled) - 1)  # The first shows the source of all.
        return [
            create(built.cubin, "cubin", _launch_infos(built.kernels), {"cuda": source})
            for built, source in zip(assembled, sources, strict=True)
        ]
    if has_own_assembler():
        return [codegen_build(each, target) for target, each in by_target.items()]
    with assembling_through(assemble):
        return [codegen_build(each, target) for target, each in by_target.items()]


def _launch_infos(kernels: tvm.IRModule) -> Any:
    """What TVM's runtime must know to launch each kernel: its parameters' types, and its grid's axes."""
    infos = {}
    for kernel in (func for _, func in prim_funcs(kernels) if "global_symbol" in func.attrs):
        types = [param.ty for param in kernel.params]
        name = str(kernel.attrs["global_symbol"])
        infos[name] = {
            "name": name,
            "arg_types": [str(ty.dtype) if isinstance(ty, ir.PrimType) else "handle" for ty in types],
            "launch_param_tags": [str(tag) for tag in kernel.attrs.get("tirx.kernel_launch_params", ())],
            "arg_extra_tags": [int(_is_tensor_map(ty)) for ty in types],
        }
    return tvm.get_global_func("runtime.LoadMetaDataFromJSON")(json.dumps({"func_info": infos}))


def _is_tensor_map(ty: ir.Type) -> bool:
    return isinstance(ty, ir.PointerType) and isinstance(ty.element_type, tirx.TensorMapType)


tirx.register_tir_pipeline(_LINKING, lambda: (lambda mod: mod, *tirx.get_tir_pipeline("s_tir")[1:]))
