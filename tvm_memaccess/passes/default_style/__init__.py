"""Takes kernels in TVM's default style, with `T.device_entry`, `T.thread_id` and tile primitives."""
