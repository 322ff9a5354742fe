// What TVM includes in every kernel. NVRTC precompiles only what comes before any other text.
#include <cuda/std/cstdint>
#include <cuda/std/limits>
#include <cuda/std/type_traits>
