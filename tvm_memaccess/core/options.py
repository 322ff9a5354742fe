"""`ma.Options`, and how a module or a function carries them."""

import os
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import tvm

from .arch import Device
from .choices import choice_of
from .errors import MemaccessError
from .stored import from_json, to_json

OPTIONS = "memaccess.options"  # the attribute of a module or a function
_SAFE = "TVM_MEMACCESS_SAFE"


@dataclass(frozen=True, kw_only=True)
class Options:
    """Switches for the optimisations.

    Attributes:
        rules: Try `ma.rules()` before dlight's on functions that have no schedule.
        barriers: Narrow and remove barriers. If off, stock TVM's all stay; missing ones are still added.
        shuffles: Replace shared memory that stays in a warp with registers and shuffles.
        pipelines: Turn staged loops into cp.async pipelines.
        hints: Choose cache hints, and emit those that were asked for. If off, all accesses are plain.
        remap: Merge blocks, widen accesses, issue loads ahead and remove bank conflicts. If off, each
            thread keeps the work and the accesses that the schedule gave it.
        dependent_launch: From sm_90 on, let each kernel of a Relax module start while the one before drains.
        tf32: Let the rules round the float32 factors of matmuls, convolutions and attention to TF32, which
            has 10 bits of fraction, and multiply them on tensor cores. Sums stay in float32.
        strict: Raise if the target lacks a cache hint, or we lack a PyTorch operator.
        safe: Emit no .nc, __restrict__, L1::no_allocate, .lu or discard, and make unsafe loads coherent.
            It also turns `remap` and `dependent_launch` off.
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
    remap: bool = True
    dependent_launch: bool = True
    tf32: bool = False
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
            value = getattr(self, field.name)
            kind, wanted = kinds.get(field.name, (bool, "True or False"))
            if not isinstance(value, kind):
                raise MemaccessError(f"Options({field.name}={value!r}): {field.name} must be {wanted}.")

    def attach(self, mod: Any) -> Any:
        """A copy of a PrimFunc or IRModule that carries these options into `tir_pipeline="memaccess"`."""
        text = to_json(asdict(self), default=os.fspath)
        if not isinstance(mod, tvm.IRModule):
            return mod.with_attr(OPTIONS, text)
        # The module's own attribute reaches the functions that Relax has yet to generate.
        mod = mod.clone().with_attr(OPTIONS, text)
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


def without_repeated_options(mod: tvm.IRModule) -> tvm.IRModule:
    """The module, in which no function has options that are just the module's own. Those prevent fusion."""
    mod, shared = mod.clone(), mod.get_attr(OPTIONS)
    for name, func in mod.functions_items():
        if shared is not None and isinstance(func, tvm.tirx.PrimFunc) and func.attrs.get(OPTIONS) == shared:
            mod[name] = func.without_attr(OPTIONS)
    return mod


def module_options(mod: tvm.IRModule) -> Options:
    """The options of a function that has none of its own."""
    return options_of(tvm.tirx.PrimFunc([], tvm.tirx.Evaluate(0)), mod)


def options_of(func: tvm.tirx.PrimFunc, mod: tvm.IRModule) -> Options:
    options = _stored(func.attrs.get(OPTIONS) or mod.get_attr(OPTIONS))
    choice = choice_of(func)
    options = replace(options, **{name: False for name, value in choice.settings.items() if value is False})  # type: ignore[arg-type]
    safe = os.environ.get(_SAFE, "").strip().lower() not in ("", "0", "false", "no", "off")
    return replace(options, safe=True) if safe else options


def _stored(text: Any) -> Options:
    if text is None:
        return Options()
    with from_json(str(text), f"attribute {OPTIONS}=", "Set it with ma.Options(...).attach(mod).") as kept:
        device = kept.pop("device", None)
        return Options(**kept, device=device and Device(**device))
