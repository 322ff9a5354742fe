"""The attention kernels of Relax's paged KV cache, with arguments and a reference."""

from dataclasses import dataclass

import numpy as np
from tvm.relax.frontend.nn.llm import kv_cache

PAGE = 16


@dataclass(frozen=True)
class Attention:
    """Sequences of those `lengths`. Decoding has one query for each, and prefill one for every token.

    The kind "ragged prefill" takes its keys and values from plain arrays, and not from pages.
    """

    kind: str
    lengths: tuple[int, ...]
    kv_heads: int = 8
    heads: int = 32
    width: int = 128

    def __str__(self):
        return f"{self.kind} of {len(self.lengths)} x {max(self.lengths)}"

    def func(self, target):
        sizes = self.kv_heads, self.heads, self.width
        if self.kind == "ragged prefill":
            func = kv_cache._attention_prefill_ragged(*sizes, self.width, "float16", {}, target)
        else:
            make = kv_cache._attention_decode if self.kind == "decode" else kv_cache._attention_prefill
            func = make(*sizes, "float16", False, {}, target)
        return func.with_attr("global_symbol", "main")

    def arguments(self, xp, rotary=0):
        """By name, in order. The pages lie in a random order."""
        rng, lengths = np.random.default_rng(0), np.array(self.lengths)
        queries, pages = np.ones_like(lengths) if self.kind == "decode" else lengths, -(-lengths // PAGE)
        positions = [np.arange(n - count, n) for n, count in zip(lengths, queries, strict=True)]
        shape = queries.sum(), self.heads, self.width

        def halves(*shape):
            return rng.standard_normal(shape, np.float32).astype("float16")

        arrays = {"q": halves(*shape)}
        arrays |= {} if self.kind == "decode" else {"q_starts": np.r_[0, queries.cumsum()]}
        places = {"k_positions": np.zeros_like(lengths), "q_positions": np.concatenate(positions)}
        if self.kind == "ragged prefill":
            arrays |= {name: halves(lengths.sum(), self.kv_heads, self.width) for name in "kv"}
            arrays |= {"kv_starts": np.r_[0, lengths.cumsum()], **dict(reversed(places.items()))}
        else:
            arrays |= {
                "pages": halves(pages.sum(), 2, self.kv_heads, PAGE, self.width),
                "page_starts": np.r_[0, pages.cumsum()],
                "page_numbers": rng.permutation(pages.sum()),
                "last_lengths": (lengths - 1) % PAGE + 1,
                **places,
            }
        arrays |= {"output": np.full(shape, np.nan, "float16"), "lse": np.zeros(shape[:2], "float32")}
        arrays = {
            name: xp.asarray(a.astype("int32") if a.dtype.kind == "i" else a) for name, a in arrays.items()
        }
        numbers = {"rotary": rotary, "rope_scale": 1.0, "rope_theta": 1e4, "scale": self.width**-0.5}
        return arrays | ({} if self.kind == "decode" else {"causal": 1}) | numbers

    def reference(self, xp, args):
        outputs, first = [], 0
        for number, length in enumerate(self.lengths):
            count = 1 if self.kind == "decode" else length
            if not length:
                outputs.append(xp.zeros((count, self.heads, self.width), "float32"))
                first += count
                continue
            k, v = (x[:, :length].astype("float32") for x in self._keys_and_values(args, number))
            q, first = args["q"][first : first + count].astype("float32").swapaxes(0, 1), first + count
            at, every = xp.arange(length - count, length), xp.arange(length)
            if args["rotary"]:
                q, k = self._rotated(xp, q, at), self._rotated(xp, k, every)
            k, v = (xp.repeat(x, self.heads // self.kv_heads, 0) for x in (k, v))
            weights = xp.exp(q @ k.swapaxes(1, 2) * args["scale"]) * (every <= at[:, None])
            outputs.append((weights / weights.sum(2, keepdims=True) @ v).swapaxes(0, 1))
        return xp.concatenate(outputs)

    def _keys_and_values(self, args, number):
        """Each as [heads, tokens, width], from the sequence's first token on."""
        if self.kind == "ragged prefill":
            return (args[name][int(args["kv_starts"][number]) :].swapaxes(0, 1) for name in "kv")
        first, end = args["page_starts"][number : number + 2].tolist()
        pages = args["pages"][args["page_numbers"][first:end]]
        return pages.transpose(1, 2, 0, 3, 4).reshape(2, self.kv_heads, -1, self.width)

    def _rotated(self, xp, x, positions):
        half = self.width // 2
        angles = positions[:, None] / 1e4 ** (xp.arange(self.width) % half / half)
        return x * xp.cos(angles) + xp.concatenate([-x[..., half:], x[..., :half]], -1) * xp.sin(angles)


ATTENTION = [
    Attention("prefill", (1024,)),
    Attention("decode", (2048,) * 16),
    Attention("decode", (512,) * 128),
]
