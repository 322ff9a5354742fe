"""Cache hints, coherent loads and `__restrict__`."""
