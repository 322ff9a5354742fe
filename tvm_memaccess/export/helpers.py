"""Collects the helper functions that a file needs, gives them short names, and finds its headers."""

import ctypes
import itertools
import operator
import re
import textwrap
from collections import Counter

from tvm.backend.cuda.codegen.header import header_generator

from ..passes.workarounds.identifiers import TAKEN
from .text import WIDTH, wrapped

_OWN = {
    "bit_cast": """template <class To, class From>
__device__ __forceinline__ To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}""",
    "floor_div": """static int64_t floor_div(int64_t a, int64_t b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}""",
    "overlap": """static bool overlap(const void* a, int64_t a_bytes, const void* b, int64_t b_bytes) {
  const char *x = (const char*)a, *y = (const char*)b;
  return a_bytes > 0 && b_bytes > 0 && x < y + b_bytes && y < x + a_bytes;
}""",
    "launch": """// Launches in clusters, or lets the kernel start before the one ahead has ended.
template <class... Parameters, class... Arguments>
static cudaError_t launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
                          cudaStream_t stream, dim3 cluster, bool is_dependent, Arguments... arguments) {
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {grid, block, shared_bytes, stream, attributes, 1};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = is_dependent;
  if (cluster.x) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {cluster.x, cluster.y, cluster.z};
  }
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}""",
    "make_tensor_map": """// Sizes start with the innermost axis. Strides, in bytes, leave that out.
static cudaError_t make_tensor_map(CUtensorMap* map, CUtensorMapDataType type, const void* data,
    std::initializer_list<int64_t> sizes, std::initializer_list<int64_t> strides,
    std::initializer_list<int> box, std::initializer_list<int> steps,
    int interleave, int swizzle, int promotion, int fill) {
  void* encode = nullptr;
  CHECK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault));
  const cuuint64_t no_stride = 0;
  CUresult result = ((decltype(&cuTensorMapEncodeTiled))encode)(
      map, type, sizes.size(), (void*)data, (const cuuint64_t*)sizes.begin(),
      strides.size() ? (const cuuint64_t*)strides.begin() : &no_stride, (const cuuint32_t*)box.begin(),
      (const cuuint32_t*)steps.begin(), (CUtensorMapInterleave)interleave, (CUtensorMapSwizzle)swizzle,
      (CUtensorMapL2promotion)promotion, (CUtensorMapFloatOOBfill)fill);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}""",
}
_CHECK = "#define CHECK(call) do { if (cudaError_t error_ = (call)) return error_; } while (0)"
_HEADERS = {
    "cstdint": r"\bu?int(\d+|ptr)_t\b|\bINT\d+_MIN\b",
    "initializer_list": r"\binitializer_list\b",
    "type_traits": r"\bstd::(is_|enable_if|conditional)",
    "cuda.h": r"\bCUtensorMap",
    "cuda_bf16.h": r"bfloat16",
    "cuda_fp16.h": r"\b(__)?half2?\b",
    "cuda_fp8.h": r"\b__nv_(cvt_\w*)?fp8",
    "math_constants.h": r"\bCUDART_",
    "mma.h": r"\bwmma::",
}
_STANDARD_TAGS = {"fp16", "bf16", "fp8", "int8", "math_constants", "mma", "warp_shuffle"}
_DEFINED_BY_TVM = re.compile(
    r"\b(make_)?(half4|nv_bfloat164)\b|\b__pack_|\b(hpow|htan|hatan|herf)\(|\bfp8_e\d|\bTVM_"
)
_TVMS_TYPES = {"uint": "unsigned", "uchar": "unsigned char", "ushort": "unsigned short"}
_PREFIX = re.compile(r"^(ma_|tvm_builtin_(ptx_|cuda_)?)")
_ONE_CALL = re.compile(
    r"\s*[\w ]*__device__[\w ]* (\w+)\(([^()&*]*)\) \{\s*(?:return )?(\w+)\(([-\w, ]*)\);\s*\}\s*"
)
_GUARDED = re.compile(r"#ifndef MA_\w+\n#define MA_\w+\n(.*?)#endif\n", re.S)
# How a helper's name starts, and what it is called then. A longer start comes first.
_VERBS = {
    "ld": "load",
    "st": "store",
    "cp_async_bulk_tensor": "copy_tile",
    "cp_async_bulk": "copy_bulk",
    "cp_async_commit_group": "commit_copies",
    "cp_async_wait_group": "wait_for_copies",
    "cp_async": "copy_async",
    "cvt": "convert",
    "sqrt": "fast_sqrt",
    "rsqrt": "fast_rsqrt",
}
_TELLING = {"cs": "streaming", "cg": "past_l1", "last": "kept", "first": "streaming"}
_TELLING |= {word: word for word in ("acquire", "release", "relaxed", "volatile")}
_FILLERS = re.compile(r"_(sync_aligned|global|shared|cta|in_place|L2|cache_hint|nc|gpu)(?=_|$)")
_DETAIL = re.compile(r"_(\d+|[bfsuvx]\d+\w*|m\d+n\d+\w*|half|float|nv|b?float\d+|int|aligned|ca|cg)(_.*)?$")
_CUDA_FUNCTIONS = re.compile(
    r"(r?norm([34]d|cdf(inv)?)?|r(sqrt|cbrt|hypot)|(sin|cos)+pi|erfc?(inv|x)|saturate)f?|any|all|std|wmma"
)


def is_in_a_library(name: str) -> bool:
    """Whether C's library, CUDA's or a fixed helper of ours has a function of that name."""
    is_cs = any(hasattr(ctypes.CDLL(f"lib{library}.so.6"), name) for library in "cm")
    return is_cs or name in _OWN or bool(_CUDA_FUNCTIONS.fullmatch(name))


class Helpers:
    def __init__(self) -> None:
        self.tags: set[str] = set()  # of TVM's headers
        self._sources: dict[str, str] = {}
        self._own: set[str] = set()

    def own(self, name: str) -> str:
        self._own.add(name)
        return name

    def constant(self, content: bytes) -> str:
        """The name of an array in the GPU's memory that holds the bytes."""
        name = f"constant_bytes_{len(self._sources)}"
        numbers = textwrap.fill(
            ", ".join(map(str, content or b"\0")), WIDTH, initial_indent="  ", subsequent_indent="  "
        )
        self._sources[name] = f"static __device__ __align__(256) unsigned char {name}[] = {{\n{numbers}\n}};"
        return name

    def use(self, name: str, source: str) -> None:
        """Our helpers come with those that they call."""
        for inner in _GUARDED.findall(source):
            self._sources.setdefault(re.findall(r"\bma_\w+", inner)[0], inner)
        self._sources.setdefault(name, _GUARDED.sub("", source))

    def only_call(self, name: str, source: str) -> tuple[str, list[str]] | None:
        """If a helper of ours or TVM's only hands on its arguments: the callee, and each argument's sign."""
        found = _PREFIX.match(name) and _ONE_CALL.fullmatch(_GUARDED.sub(r"\1", source))
        if not found or found[1] != name:
            return None
        parameters = [part.split()[-1] for part in found[2].split(",") if part.strip()]
        operands = found[4].replace(",", " ").split()
        if [operand.lstrip("-") for operand in operands] != parameters:
            return None
        return found[3], ["-" if operand.startswith("-") else "" for operand in operands]

    def takes_constants(self, name: str) -> bool:
        """Whether the helper is one of ours that writes no global memory."""
        return name.startswith(("ma_ld_", "ma_cp_async_", "ma_prefetch")) and name in self._sources

    def names(self, taken: set[str]) -> dict[str, str]:
        """The shortest of each generated helper's names that tells it from the others."""
        choices = {name: _names_for(name) for name in self._sources if _PREFIX.match(name)}
        taken = taken | _OWN.keys() | self._sources.keys()
        chosen: dict[str, str] = {}
        for step in range(3):
            wanted = Counter(names[step] for name, names in choices.items() if name not in chosen)
            free = {wish for wish, count in wanted.items() if count == 1} - taken - set(chosen.values())
            chosen = {name: names[step] for name, names in choices.items() if names[step] in free} | chosen
        return chosen

    def preamble(self, code: str, names: dict[str, str]) -> list[str]:
        """What goes before `code`: the headers, and each helper that it needs."""
        sources = (
            _tidy(source, names) if _PREFIX.match(name) else source for name, source in self._sources.items()
        )
        parts = [*filter(None, map(str.strip, sources)), *(_OWN[name] for name in _OWN if name in self._own)]
        if "CHECK(" in "\n".join([*parts, code]):
            parts.insert(0, _CHECK)
        if _DEFINED_BY_TVM.search("\n".join([*parts, code])):
            parts.insert(0, header_generator(sorted(self.tags | {"fp16", "bf16", "fp8"})).strip())
        elif tags := sorted(self.tags - _STANDARD_TAGS):
            parts.insert(0, _added_by(tags))
        whole = "\n".join([*parts, code])
        lines = [f"#include <{header}>" for header, use in _HEADERS.items() if re.search(use, whole)]
        if "wmma::" in whole:
            lines += ["", "namespace wmma = nvcuda::wmma;"]
        return [*lines, *(line for part in parts for line in ["", *part.splitlines()])]


def _added_by(tags: list[str]) -> str:
    """What these tags add to TVM's header."""
    plain, full = (header_generator(each).splitlines() for each in ([], tags))
    shared = len(list(itertools.takewhile(bool, map(operator.eq, plain, full))))
    return "\n".join(full[shared:]).strip()


def _tidy(source: str, names: dict[str, str]) -> str:
    source = re.sub(r"\b\w+\b", lambda word: names.get(word[0]) or _TVMS_TYPES.get(word[0], word[0]), source)
    lines = (
        wrapped(line.lstrip(), line[: -len(line.lstrip())]) for line in source.splitlines() if line.strip()
    )
    return "\n".join(part for parts in lines for part in parts)


def _names_for(name: str) -> list[str]:
    """Three names, each longer than the last."""
    plain = _PREFIX.sub("", name)
    verb = next((verb for verb in _VERBS if f"{plain}_".startswith(f"{verb}_")), "")
    full = _VERBS.get(verb, "") + plain.removeprefix(verb)
    middle = _FILLERS.sub("", full)
    short = _DETAIL.sub("", middle)
    if verb in ("ld", "st", "cp_async"):
        telling = [
            _TELLING[word]
            for word in plain.split("_")
            if word in _TELLING and (verb, word) != ("cp_async", "cg")
        ]
        short = "_".join([_VERBS[verb], *telling[:1]])
    return [
        f"{each}_of" if is_in_a_library(each) or TAKEN.fullmatch(each) else each
        for each in (short, middle, full)
    ]
