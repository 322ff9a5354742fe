"""Runs lowered TensorIR on the CPU, and reports a race wherever another order could change a result."""
