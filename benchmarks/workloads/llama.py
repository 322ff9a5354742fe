"""A Llama-shaped decoder with the paged KV cache, in float16 with sums in float32."""

import functools
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relax, te, tirx
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn import op
from tvm.relax.frontend.nn.llm.kv_cache import PagedKVCache, RopeMode, TIRPagedKVCache

F16, PAGE, GROUP = "float16", 16, 128


@dataclass(frozen=True)
class Shape:
    """By default that of Llama 3.2 1B, whose output layer shares the embedding's weights.

    With 4 `bits`, every matrix has a scale and a zero point for each `GROUP` weights of a row.
    """

    layers: int = 16
    hidden: int = 2048
    inner: int = 8192
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256
    bits: int = 16

    @property
    def width(self):
        return self.hidden // self.heads


class Packed(nn.Module):
    def __init__(self, rows, columns):
        self.words = nn.Parameter((rows, columns // 8), "uint32")
        self.scales = nn.Parameter((rows, columns // GROUP), F16)
        self.zeros = nn.Parameter((rows, columns // GROUP), "uint8")

    def forward(self):
        def unpack(words, scales, zeros):
            def element(j, k):
                number = words[j, k // 8] >> (k % 8 * 4).astype("uint32") & tirx.const(15, "uint32")
                return (number.astype(F16) - zeros[j, k // GROUP].astype(F16)) * scales[j, k // GROUP]

            return te.compute((words.shape[0], words.shape[1] * 8), element, "Unpacked")

        return op.tensor_expr_op(unpack, "unpack", [self.words, self.scales, self.zeros])


def matrix(shape, rows, columns):
    return nn.Parameter((rows, columns), F16) if shape.bits == 16 else Packed(rows, columns)


def unpacked(weight):
    return weight() if isinstance(weight, Packed) else weight


def linear(x, weight, dtype=F16):
    return op.matmul(x, op.permute_dims(unpacked(weight)), out_dtype="float32").astype(dtype)


class Layer(nn.Module):
    def __init__(self, shape):
        self.shape, hidden = shape, shape.hidden
        self.first_norm, self.second_norm = (nn.RMSNorm(hidden, -1, bias=False, dtype=F16) for _ in range(2))
        self.qkv = matrix(shape, (shape.heads + 2 * shape.kv_heads) * shape.width, hidden)
        self.out = matrix(shape, hidden, hidden)
        self.up = matrix(shape, 2 * shape.inner, hidden)
        self.down = matrix(shape, hidden, shape.inner)

    def forward(self, x, cache, number):
        (batch, length, _), shape = x.shape, self.shape
        qkv = op.reshape(
            linear(self.first_norm(x), self.qkv),
            (batch, length, shape.heads + 2 * shape.kv_heads, shape.width),
        )
        mixed = cache.attention_with_fused_qkv(number, qkv, shape.heads, shape.width**-0.5)
        x = x + linear(op.reshape(mixed, x.shape), self.out)
        gate, value = op.split(linear(self.second_norm(x), self.up), 2, -1)
        return x + linear(op.silu(gate) * value, self.down)


class Llama(nn.Module):
    def __init__(self, shape, target):
        self.shape, self.target = shape, target
        self.embedding = matrix(shape, shape.vocabulary, shape.hidden)
        self.layers = nn.ModuleList([Layer(shape) for _ in range(shape.layers)])
        self.norm = nn.RMSNorm(shape.hidden, -1, bias=False, dtype=F16)

    def hidden(self, tokens, cache):
        x = op.take(unpacked(self.embedding), tokens, 0)
        for number, layer in enumerate(self.layers):
            x = layer(x, cache, number)
        return x

    def decode(self, tokens, cache):
        return linear(self.norm(self.hidden(tokens, cache)), self.embedding, "float32")

    def decode_batch(self, tokens, cache):
        return self.decode(tokens, cache)

    def prefill(self, tokens, cache):
        def last(x):
            return te.compute((1, 1, x.shape[2]), lambda b, _, j: x[b, x.shape[1] - 1, j], name="Last")

        return linear(
            self.norm(op.tensor_expr_op(last, "last", [self.hidden(tokens, cache)])),
            self.embedding,
            "float32",
        )

    def make_cache(self, batch: tirx.Var, tokens: tirx.Var, chunk: tirx.Var):
        shape = self.shape
        sizes = batch, tokens, chunk, PAGE, 0, relax.ShapeExpr([0, shape.layers]), shape.layers
        heads = shape.heads, shape.kv_heads, shape.width, shape.width, 0, 0
        rope = RopeMode.NORMAL, 1, 500000, {}, relax.prim_value(0), shape.width
        return TIRPagedKVCache("mha", *sizes, *heads, *rope, False, F16, self.target)


def llama(shape, target, batch=16):
    """The module, and each parameter's name and shape."""
    cache, mode = nn.spec.Object(object_type=PagedKVCache), {"param_mode": "packed", "effect_mode": "none"}
    tokens = {"decode": [1, 1], "decode_batch": [batch, 1], "prefill": [1, "length"]}
    methods = {
        name: {"tokens": nn.spec.Tensor(s, "int32"), "cache": cache, "$": mode} for name, s in tokens.items()
    }
    methods["make_cache"] = {"batch": int, "tokens": int, "chunk": int, "$": mode | {"param_mode": "none"}}
    mod, params = Llama(shape, target).export_tvm(methods)
    return mod, [(name, tuple(map(int, param.shape))) for name, param in params]


def random_weights(xp, params):
    """Scaled so that activations stay near 1."""
    rng = xp.random.default_rng(0)
    draws = (rng.standard_normal(shape, dtype=np.float32) for _, shape in params)
    return [(1 + w / 10 if w.ndim == 1 else w / w.shape[1] ** 0.5).astype(F16) for w in draws]


def in_four_bits(xp, weights):
    """The weights for a shape with 4 bits, and the float16 ones that those stand for."""
    packed, rounded = [], []
    for w in weights:
        if w.ndim == 1:
            packed.append(w)
            rounded.append(w)
            continue
        groups = w.reshape(len(w), -1, GROUP)
        least = groups.min(2, keepdims=True)
        scales = (groups.max(2, keepdims=True) - least) / 15
        zeros = xp.rint(-least / scales).clip(0, 15)
        numbers = (xp.rint(groups / scales) + zeros).clip(0, 15)
        words = numbers.astype("uint32").reshape(len(w), -1, 8) << xp.arange(0, 32, 4, dtype="uint32")
        packed += [words.sum(2, "uint32"), scales[..., 0].copy(), zeros[..., 0].astype("uint8")]
        rounded.append(((numbers - zeros) * scales).reshape(w.shape))
    return packed, rounded


@functools.cache
def _cache_function(name):
    return tvm.get_global_func(f"vm.builtin.kv_state_{name}")


class Session:
    """Runs the compiled model. Each step is taken back, so that it can be repeated."""

    def __init__(self, executable, weights, sequences, context):
        self.machine, self.weights = (
            relax.VirtualMachine(executable, tvm.cuda()),
            tvm.runtime.convert(weights),
        )
        sizes = sequences + 1, (sequences + 1) * (context + PAGE), context
        self.cache = self.machine["make_cache"](*(tvm.runtime.ShapeTuple([n]) for n in sizes))
        for sequence in range(sequences + 1):
            self._builtin("add_sequence", sequence)

    def _builtin(self, name, *args):
        _cache_function(name)(self.cache, *args)

    def run(self, function, sequences, tokens, keep=False, how=lambda call: call()):
        """`how` gets the call of the model, while the cache is ready for it."""
        lengths = [tokens.shape[1]] * len(sequences)
        self._builtin("begin_forward", tvm.runtime.ShapeTuple(sequences), tvm.runtime.ShapeTuple(lengths))
        logits = how(lambda: self.machine[function](tokens, self.cache, self.weights))
        self._builtin("end_forward")
        if keep:  # The next step has other pages, and the cache uploads them without waiting for this one.
            tvm.cuda().sync()
        for sequence, length in () if keep else zip(sequences, lengths, strict=True):
            self._builtin("popn", sequence, length)
        return logits
