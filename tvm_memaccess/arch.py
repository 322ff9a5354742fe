"""x"""

from __future__ import annotations

from typing import Any

WARP_SIZE = 32


def is_emulated(dtype: Any, sm: int) -> bool:
    """TVM computes such a type in a wider one, and holds it so in shared memory."""
    return 0 < sm < (89 if dtype.startswith("float8") else 80 if dtype.startswith("bfloat16") else 0)
