"""From a module to an executable: the driver, the cache, the workers and NVRTC."""
