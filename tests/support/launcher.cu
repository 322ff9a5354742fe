// Launches main_kernel from a cubin: launcher CUBIN GX GY GZ BX BY BZ DYNAMIC_BYTES [FILE | =INTEGER]...
#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <map>
#include <string>
#include <vector>

#define TRY(call) \
  if (CUresult code = (call)) return std::printf("%s failed with %d\n", #call, code), 3

int main(int argc, char** argv) {
  CUcontext context;
  CUmodule module;
  CUfunction kernel;
  TRY(cuInit(0));
  TRY(cuDevicePrimaryCtxRetain(&context, 0));
  TRY(cuCtxSetCurrent(context));
  TRY(cuModuleLoad(&module, argv[1]));
  TRY(cuModuleGetFunction(&kernel, module, "main_kernel"));

  std::map<std::string, CUdeviceptr> values;  // A file that is named twice is one array.
  std::vector<void*> args;
  for (int i = 9; i < argc; ++i) {
    CUdeviceptr& value = values[argv[i]];
    if (argv[i][0] == '=') {
      value = std::atoll(argv[i] + 1);
    } else if (!value) {
      std::ifstream file(argv[i], std::ios::binary);
      std::vector<char> bytes{std::istreambuf_iterator<char>(file), {}};
      TRY(cuMemAlloc(&value, bytes.size()));
      TRY(cuMemcpyHtoD(value, bytes.data(), bytes.size()));
    }
    args.push_back(&value);
  }
  auto n = [&](int i) { return std::atoi(argv[i]); };
  TRY(cuLaunchKernel(kernel, n(2), n(3), n(4), n(5), n(6), n(7), n(8), nullptr, args.data(), nullptr));
  TRY(cuCtxSynchronize());
}
