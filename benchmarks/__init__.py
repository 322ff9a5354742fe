import tvm_memaccess  # noqa: F401  # It must come before TVM, to find it a CUDA runtime.
