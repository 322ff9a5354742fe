"""Programs that people write around a model. Each gets a function that compiles, and returns one run."""

import functools

import torch

from .torch_models import BRAIN, DECODER, FLOAT, HALF, tokens, transformer, vision


def generating(cache, compile_):
    from transformers import CompileConfig

    model = transformer("LlamaForCausalLM", HALF, **DECODER | {"use_cache": True})
    prompt = torch.randint(5, 1000, (1, 40))
    how = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False, "cache_implementation": cache}
    if cache == "static" and compile_.keywords:  # transformers itself compiles the steps after the prompt.
        how["compile_config"] = CompileConfig(**{"mode": None} | compile_.keywords)
    else:
        how["disable_compile"] = True
        model.forward = compile_(model.forward)
    return lambda: model.generate(prompt, **how, output_logits=True, return_dict_in_generate=True).logits[:2]


def varying_shapes(compile_):
    model = compile_(transformer("BertModel", HALF, num_hidden_layers=4))
    batches = [tokens(2 + 3 * i % 13, 17 + 29 * i, True)() for i in range(12)]
    return torch.no_grad()(lambda: [model(**batch).pooler_output for batch in batches])


def autocast(compile_):
    model, (x,), _ = vision("resnet18", FLOAT, 64, 3, 224, 224)()
    model = compile_(model)
    return torch.inference_mode()(torch.autocast("cuda", BRAIN)(lambda: model(x)))


def training(compile_):
    model = transformer("LlamaForCausalLM", BRAIN, **DECODER).train()
    ids, forward = torch.randint(5, 32000, (4, 1024)), compile_(model)

    def step():
        model.zero_grad()
        loss = forward(input_ids=ids, labels=ids).loss
        loss.backward()
        return loss.detach(), model.model.layers[0].self_attn.q_proj.weight.grad

    return step


def small_call(compile_):
    relu, x = compile_(lambda x: x.relu()), torch.randn(1024)
    return lambda: relu(x)


# Each with its mode, and the least speed-up over Inductor that is its target.
PROGRAMS = {
    "training step": (training, None, 1.1),
    "generate": (functools.partial(generating, "dynamic"), None, 1),
    "12 batches of varying shape": (varying_shapes, None, 1),
    "generate, static cache": (functools.partial(generating, "static"), None, 1),
    "generate, static cache, graphs": (functools.partial(generating, "static"), "reduce-overhead", 1),
    "autocast": (autocast, None, 1),
    "autocast, graphs": (autocast, "reduce-overhead", 1),
    "a ReLU of 1024 elements": (small_call, None, 1),
}
