"""What the package raises and warns."""


class MemaccessError(Exception):
    """A request that cannot be honoured. The message names the subject, the rule and the fix."""


class CheckError(MemaccessError, AssertionError):
    """A kernel's results differ from its reference."""


class MemaccessWarning(UserWarning):
    """Compilation went on, but an access could not be ordered or a pass had to be abandoned."""
