"""What the package raises and warns."""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

import tvm_ffi

# Ctrl-C in a callback of TVM's would otherwise come out as a RuntimeError, and be taken for a failed pass.
tvm_ffi.register_error("KeyboardInterrupt", KeyboardInterrupt)


_held: ContextVar[list[str] | None] = ContextVar("held", default=None)


def warn(message: str) -> None:
    if (held := _held.get()) is None:
        warnings.warn(message, MemaccessWarning, stacklevel=3)
    else:
        held.append(message)


@contextlib.contextmanager
def holding_warnings() -> Iterator[list[str]]:
    """Yields a list that gets this thread's warnings, in place of Python's filters."""
    held: list[str] = []
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)


def describe(error: BaseException | None) -> str:
    """The error's type and message, on one line of bounded length."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


@tvm_ffi.register_error  # So that it keeps its type on the way out through TVM's C++.
class MemaccessError(Exception):
    """A request that cannot be honoured. The message names the subject, the rule and the fix."""


class CheckError(MemaccessError, AssertionError):
    """A kernel's results differ from its reference."""


class SimulationError(MemaccessError):
    """`ma.simulate` found a fault in a kernel.

    Attributes:
        kind: A stable name for the fault; docs/simulator.md lists them.
        buffer: The buffer concerned, if any.
        byte: The offset in it.
        threads: For each thread concerned, its blockIdx and its flat index in the block.
        statements: For each of them, the text of its statement.
    """

    kind: str
    buffer: str | None
    byte: int | None
    threads: tuple[tuple[tuple[int, int, int], int], ...]
    statements: tuple[str, ...]


class RaceError(SimulationError):
    """A kernel's results depend on the order in which its threads or copies happen to run."""


class MemaccessWarning(UserWarning):
    """Compilation went on, but an access could not be ordered or a pass had to be abandoned."""
