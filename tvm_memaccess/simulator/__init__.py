"""The independent judge: runs lowered TensorIR on the CPU, and says if another order could change it."""
