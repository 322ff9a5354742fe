"""What a TensorIR script calls: `ma.load`, `ma.shuffle` and the other intrinsics, and `T.memaccess`."""
