"""The rule for matmuls, and for convolutions that can be written as one."""
