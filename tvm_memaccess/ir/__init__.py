"""Our IR operations with their PTX, tile layouts, and helpers that read and build TensorIR."""
