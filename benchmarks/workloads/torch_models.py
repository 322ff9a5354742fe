"""The zoo: unmodified models from torchvision, timm and transformers, with random weights.

Each entry makes a model with its positional and its keyword inputs, on the current default device.
"""

import torch

HALF, BRAIN, FLOAT = torch.float16, torch.bfloat16, torch.float32
DECODER = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
    "use_cache": False,
}


@torch.no_grad()
def _ready(model, dtype):
    for module in model.modules():  # Fresh statistics would make each batch norm an identity.
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.8, 1.2)
            module.weight.uniform_(0.5, 1)
    return model.eval().to(dtype)


def vision(name, dtype, *shape, channels_last=False):
    """A name is torchvision's, or timm's after "timm/"."""

    def make():
        if name.startswith("timm/"):
            import timm

            model = timm.create_model(name.removeprefix("timm/"))
        else:
            import torchvision

            model = torchvision.models.get_model(name)
        model, x = _ready(model, dtype), torch.randn(shape, dtype=dtype)
        if channels_last:
            model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
        return model, (x,), {}

    return make


def transformer(name, dtype, **config):
    import transformers

    kind = getattr(transformers, name)
    return _ready(kind(kind.config_class(**config)), dtype)


def hugging_face(name, dtype, inputs, tf32=False, **config):
    def make():
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        named = {key: x.to(dtype) if x.is_floating_point() else x for key, x in inputs().items()}
        return transformer(name, dtype, **config), (), named

    return make


def tokens(batch, length, padded=False, decoder=0):
    def make():
        inputs = {"input_ids": torch.randint(5, 1000, (batch, length))}
        if padded:
            lengths = torch.linspace(length, length // 3, batch)
            inputs["attention_mask"] = (torch.arange(length) < lengths[:, None]).long()
        if decoder:
            inputs["decoder_input_ids"] = torch.randint(5, 1000, (batch, decoder))
        return inputs

    return make


def signal(name, *shape):
    return lambda: {name: torch.randn(shape)}


class Messages(torch.nn.Module):
    """Two rounds of message passing over a graph."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(256, 128) for _ in range(2))

    def forward(self, x, source, target):
        for layer in self.layers:
            x = layer(torch.cat([x, torch.zeros_like(x).index_add_(0, target, x[source])], 1)).relu()
        return x


def _messages():
    return Messages().eval(), (torch.randn(100_000, 128), *torch.randint(100_000, (2, 1_000_000))), {}


_EXPERTS = DECODER | {"num_hidden_layers": 2, "intermediate_size": 2048}
ZOO = {
    "DenseNet-121": vision("densenet121", HALF, 16, 3, 224, 224),
    "Swin-T": vision("timm/swin_tiny_patch4_window7_224", HALF, 16, 3, 224, 224),
    "EfficientNet-B0": vision("timm/efficientnet_b0", HALF, 32, 3, 224, 224),
    "T5-small": hugging_face("T5ForConditionalGeneration", BRAIN, tokens(8, 256, True, 64), use_cache=False),
    "Mamba": hugging_face("MambaModel", BRAIN, tokens(8, 16), num_hidden_layers=2, use_cache=False),
    "ResNet-50, channels last": vision("resnet50", HALF, 32, 3, 224, 224, channels_last=True),
    "BERT base, padded": hugging_face("BertModel", HALF, tokens(16, 384, True)),
    "Qwen3, padded": hugging_face("Qwen3ForCausalLM", BRAIN, tokens(4, 1024, True), **DECODER),
    "Mixtral": hugging_face("MixtralForCausalLM", BRAIN, tokens(2, 512), **_EXPERTS),
    "wav2vec 2.0": hugging_face("Wav2Vec2Model", HALF, signal("input_values", 8, 80000), num_hidden_layers=4),
    "ResNet-18, float32": vision("resnet18", FLOAT, 32, 3, 224, 224),
    "ViT base, TF32": hugging_face(
        "ViTModel", FLOAT, signal("pixel_values", 16, 3, 224, 224), tf32=True, num_hidden_layers=4
    ),
    "DistilBERT, one sentence": hugging_face("DistilBertModel", HALF, tokens(1, 24)),
    "R3D-18": vision("r3d_18", HALF, 4, 3, 16, 112, 112),
    "message passing": _messages,
}
