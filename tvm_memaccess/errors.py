"""What the package raises and warns."""

import tvm_ffi


@tvm_ffi.register_error  # So that it keeps its type on the way out through TVM's C++.
class MemaccessError(Exception):
    """A request that cannot be honoured. The message names the subject, the rule and the fix."""


class CheckError(MemaccessError, AssertionError):
    """A kernel's results differ from its reference."""


class MemaccessWarning(UserWarning):
    """Compilation went on, but an access could not be ordered or a pass had to be abandoned."""
