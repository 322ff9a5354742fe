"""`tvm-memaccess demo`."""
