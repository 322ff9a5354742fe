"""Options, and the devices that defaults are chosen for."""

from __future__ import annotations

import json
import os
import re
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import tvm

from .choices import choice_of
from .errors import MemaccessError

_ATTRIBUTE = "memaccess.options"
_FORMAT = 1
_SAFE = "TVM_MEMACCESS_SAFE"
_KIB, _MIB = 1 << 10, 1 << 20
STATIC_SHARED_BYTES = 48 * _KIB


@dataclass(frozen=True, kw_only=True)
class Device:
    """The card to choose defaults for. It changes how fast a kernel is, never whether it is right."""

    sm_count: int
    l2_bytes: int
    shared_bytes_per_sm: int
    threads_per_sm: int = 2048

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if type(value) is not int or value <= 0:
                raise MemaccessError(f"Device({name}={value!r}): {name} must be a positive integer.")


# T4, A100, A10, L40S, H100 SXM, B200, Jetson Thor and RTX 5090.
_DEVICES = {
    75: Device(sm_count=40, l2_bytes=4 * _MIB, shared_bytes_per_sm=64 * _KIB, threads_per_sm=1024),
    80: Device(sm_count=108, l2_bytes=40 * _MIB, shared_bytes_per_sm=164 * _KIB),
    86: Device(sm_count=72, l2_bytes=6 * _MIB, shared_bytes_per_sm=100 * _KIB, threads_per_sm=1536),
    89: Device(sm_count=142, l2_bytes=96 * _MIB, shared_bytes_per_sm=100 * _KIB, threads_per_sm=1536),
    90: Device(sm_count=132, l2_bytes=50 * _MIB, shared_bytes_per_sm=228 * _KIB),
    100: Device(sm_count=148, l2_bytes=126 * _MIB, shared_bytes_per_sm=228 * _KIB),
    110: Device(sm_count=20, l2_bytes=32 * _MIB, shared_bytes_per_sm=228 * _KIB, threads_per_sm=1536),
    120: Device(sm_count=170, l2_bytes=96 * _MIB, shared_bytes_per_sm=100 * _KIB, threads_per_sm=1536),
}


@dataclass(frozen=True)
class Limits:
    """What a target allows one block: threads, and bytes of shared memory without opting in to more."""

    threads: int
    shared_bytes: int


def limits_of(target: tvm.target.Target) -> Limits:
    threads = (int(target.attrs.get(key, 1024)) for key in ("max_threads_per_block", "max_num_threads"))
    shared = int(target.attrs.get("max_shared_memory_per_block", STATIC_SHARED_BYTES))
    return Limits(min(*threads, 1024), min(shared, STATIC_SHARED_BYTES))


def default_device(sm: int) -> Device:
    """The table's entry for the closest architecture that is not newer."""
    return _DEVICES[max((known for known in _DEVICES if known <= sm), default=min(_DEVICES))]


def shared_bytes_per_block(sm: int, device: Device) -> int:
    """The most that a block may opt in to, on every card that runs the code. That for sm_80 runs on sm_86."""
    most = 227 * _KIB if sm in (90, 100, 103, 110) else 99 * _KIB if sm >= 80 else 48 * _KIB
    return min(most, device.shared_bytes_per_sm - _KIB)


def most_shared_bytes(sm: int) -> int:
    """The most that a block may opt in to on the largest card of that architecture."""
    known = {70: 96 * _KIB, 72: 96 * _KIB, 87: 163 * _KIB}
    return known.get(sm, default_device(sm).shared_bytes_per_sm - _KIB * (sm >= 80))


def sm_of(target: tvm.target.Target) -> int:
    """90 for a target whose arch is sm_90 or sm_90a; 0 if it is not a CUDA target."""
    if target.kind.name != "cuda":
        return 0
    match = re.search(r"\d+", str(target.attrs.get("arch", "")))
    return int(match.group()) if match else 50


def as_target(target: Any) -> tvm.target.Target:
    try:
        return tvm.target.Target(target)
    except (ValueError, TypeError) as error:
        raise MemaccessError(
            f"Cannot use {target!r} as a target. Pass a tvm.target.Target, "
            'or {"kind": "cuda", "arch": "sm_90"}.'
        ) from error


def cuda_target(arch: str) -> tvm.target.Target:
    """A target for `arch` with the limits that every CUDA device meets."""
    if not re.fullmatch(r"sm_\d{2,3}[af]?", arch):
        raise MemaccessError(f"Unknown architecture {arch!r}: write it as sm_80, sm_90 and so on.")
    limits = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 48 * _KIB, "thread_warp_size": 32}
    return tvm.target.Target({"kind": "cuda", "arch": arch, **limits})


@dataclass(frozen=True, kw_only=True)
class Options:
    """Which levers to use.

    Attributes:
        rules: Try `ma.rules()` before dlight's on functions that have no schedule.
        barriers: Narrow and remove barriers. If off, stock TVM's all stay; missing ones are still added.
        shuffles: Replace shared memory that stays in a warp with registers and shuffles.
        pipelines: Turn staged loops into cp.async pipelines.
        hints: Choose cache hints, and emit those that were asked for. If off, all accesses are plain.
        strict: Raise instead of falling back when the target lacks a cache hint.
        safe: Emit no .nc, __restrict__, L1::no_allocate, .lu or discard, and make unsafe loads coherent.
            Setting the environment variable TVM_MEMACCESS_SAFE to 1 turns it on for every function.
        device: The card to choose defaults for. By default, a typical one of the target's architecture.
        records: The folder of `ma.tune`, or of a MetaSchedule search. Functions that it has records for
            are built as the best one says.
    """

    rules: bool = True
    barriers: bool = True
    shuffles: bool = True
    pipelines: bool = True
    hints: bool = True
    strict: bool = False
    safe: bool = False
    device: Device | None = None
    records: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        kinds: dict[str, tuple[Any, str]] = {
            "device": (Device | None, "an ma.Device or None"),
            "records": (str | os.PathLike | None, "a folder or None"),
        }
        for field in fields(self):
            value, (kind, wanted) = getattr(self, field.name), kinds.get(field.name, (bool, "True or False"))
            if not isinstance(value, kind):
                raise MemaccessError(f"Options({field.name}={value!r}): {field.name} must be {wanted}.")

    def attach(self, mod: Any) -> Any:
        """A copy of a PrimFunc or IRModule that carries these options into `tir_pipeline="memaccess"`."""
        text = json.dumps({"version": _FORMAT, **asdict(self)}, default=os.fspath)
        if not isinstance(mod, tvm.IRModule):
            return mod.with_attr(_ATTRIBUTE, text)
        # The module's own attribute reaches the functions that Relax has yet to generate.
        mod = mod.clone().with_attr(_ATTRIBUTE, text)
        for name, func in mod.functions_items():
            if isinstance(func, tvm.tirx.PrimFunc):
                mod[name] = self.attach(func)
        return mod


def as_module(mod: Any, options: Options | None) -> tvm.IRModule:
    """A copy of what the user passed, which carries the options."""
    if isinstance(mod, tvm.tirx.PrimFunc):
        mod = tvm.IRModule.from_expr(mod)
    if not isinstance(mod, tvm.IRModule):
        hint = " Pass sch.mod." if isinstance(mod, tvm.s_tir.Schedule) else ""
        raise MemaccessError(f"Expected a PrimFunc or an IRModule, and got a {type(mod).__name__}.{hint}")
    if not isinstance(options, Options | None):
        raise MemaccessError(f"options must be an ma.Options, and is a {type(options).__name__}.")
    return options.attach(mod) if options else mod.clone()


def options_of(func: tvm.tirx.PrimFunc, mod: tvm.IRModule) -> Options:
    options, choice = _stored(func.attrs.get(_ATTRIBUTE) or mod.get_attr(_ATTRIBUTE)), choice_of(func)
    options = replace(options, **{name: False for name, value in choice.settings.items() if value is False})  # type: ignore[arg-type]
    safe = os.environ.get(_SAFE, "").strip().lower() not in ("", "0", "false", "no", "off")
    return replace(options, safe=True) if safe else options


def _stored(text: Any) -> Options:
    if text is None:
        return Options()
    try:
        stored = json.loads(str(text))
        if stored.pop("version") != _FORMAT:
            raise ValueError("unknown version")
        device = stored.pop("device", None)
        return Options(**stored, device=device and Device(**device))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise MemaccessError(
            f"Cannot read the attribute {_ATTRIBUTE}={text!r}: it is damaged, or a newer tvm-memaccess "
            "wrote it. Set it with ma.Options(...).attach(mod)."
        ) from error
