"""Room on Python's stack for deeply nested expressions."""

import contextlib
import sys
from collections.abc import Iterator

_FRAMES = 100_000


@contextlib.contextmanager
def deep_recursion() -> Iterator[None]:
    """Raises Python's recursion limit, since each level of an expression takes a few frames."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(max(before, _FRAMES))
    try:
        yield
    finally:
        sys.setrecursionlimit(before)
