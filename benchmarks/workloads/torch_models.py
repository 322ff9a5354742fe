"""The zoo: unmodified models from torchvision, timm and transformers, with random weights.

Each entry makes a model with its positional and its keyword inputs, on the current default device.
"""

import torch

from . import torch_layers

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


def vision(name, dtype, *shape, channels_last=False, **settings):
    """A name is torchvision's, or timm's after "timm/"."""

    def make():
        if name.startswith("timm/"):
            import timm

            model = timm.create_model(name.removeprefix("timm/"))
        else:
            import torchvision

            model = torchvision.models.get_model(name, **settings)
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


def own(build, dtype, *inputs):
    """Each input is the shape of random numbers, or a function that makes it."""

    def make():
        given = (each() if callable(each) else torch.randn(each, dtype=dtype) for each in inputs)
        return _ready(build(), dtype), tuple(given), {}

    return make


def _ids(*shape):
    return lambda: torch.randint(100_000, shape)


def _segmenting(name, dtype, *shape):
    return vision(name, dtype, *shape, weights_backbone=None)


def _seeing(name, dtype, *shape, **config):
    return hugging_face(name, dtype, signal("pixel_values", *shape), **config)


class _Heads(torch.nn.Module):
    def __init__(self, backbone, head):
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, x):
        return self.head(list(self.backbone(x).values()))


def _retina_net():
    """Its backbone, pyramid and heads. The choice of boxes that follows them depends on the data."""
    from torchvision.models import detection

    backbone = detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, returned_layers=[2, 3, 4]
    )
    return _Heads(backbone, detection.RetinaNet(backbone, 91).head)


def _speech_and_text():
    return {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": torch.randint(5, 1000, (1, 32))}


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
_THREE_LAYERS = {"num_hidden_layers": 3}
_RESNET_18 = {
    "model_type": "resnet",
    "layer_type": "basic",
    "depths": [2] * 4,
    "hidden_sizes": [64, 128, 256, 512],
}
# These were listed before any was timed. A name ends with its type and its batch.
FURTHER = {
    "DETR, f32 x 1": _seeing(
        "DetrForObjectDetection",
        FLOAT,
        1,
        3,
        640,
        640,
        backbone_config=_RESNET_18,
        encoder_layers=2,
        decoder_layers=2,
    ),
    "YOLOS, f16 x 1": _seeing("YolosForObjectDetection", HALF, 1, 3, 512, 512, **_THREE_LAYERS),
    "RetinaNet, bf16 x 1": own(_retina_net, BRAIN, (1, 3, 640, 640)),
    "SegFormer, f16 x 64": _seeing("SegformerForSemanticSegmentation", HALF, 64, 3, 256, 256, num_labels=19),
    "DeepLab, bf16 x 1": _segmenting("deeplabv3_mobilenet_v3_large", BRAIN, 1, 3, 520, 520),
    "FCN, f32 x 1": _segmenting("fcn_resnet50", FLOAT, 1, 3, 384, 384),
    "UPerNet, f16 x 1": _seeing(
        "UperNetForSemanticSegmentation",
        HALF,
        1,
        3,
        512,
        512,
        use_auxiliary_head=False,
        backbone_config=_RESNET_18 | {"out_indices": [1, 2, 3, 4]},
    ),
    "U-Net, f16 x 64": own(torch_layers.UNet, HALF, (64, 4, 32, 32), (64,)),
    "latent decoder, f32 x 1": own(torch_layers.latent_decoder, FLOAT, (1, 4, 64, 64)),
    "DiT, bf16 x 64": own(torch_layers.DiffusionTransformer, BRAIN, (64, 4, 32, 32), (64,)),
    "Whisper, f16 x 1": hugging_face("WhisperModel", HALF, _speech_and_text, use_cache=False),
    "Conformer, bf16 x 64": hugging_face(
        "Wav2Vec2ConformerModel", BRAIN, signal("input_values", 64, 16000), num_hidden_layers=2
    ),
    "HiFi-GAN, f32 x 1": hugging_face("SpeechT5HifiGan", FLOAT, signal("spectrogram", 1, 256, 80)),
    "AST, bf16 x 1": hugging_face("ASTModel", BRAIN, signal("input_values", 1, 1024, 128), **_THREE_LAYERS),
    "R(2+1)D, bf16 x 1": vision("r2plus1d_18", BRAIN, 1, 3, 16, 112, 112),
    "MC3, f32 x 1": vision("mc3_18", FLOAT, 1, 3, 16, 112, 112),
    "TimeSformer, f16 x 1": _seeing("TimesformerModel", HALF, 1, 8, 3, 224, 224, num_hidden_layers=2),
    "DLRM, f32 x 64": own(torch_layers.Dlrm, FLOAT, (64, 13), _ids(8, 64, 40)),
    "DeepFM, f16 x 64": own(torch_layers.DeepFm, HALF, _ids(64, 39)),
    "ConvNeXt-T, bf16 x 64": vision("convnext_tiny", BRAIN, 64, 3, 224, 224),
    "MobileNet v2, f32 x 64": vision("mobilenet_v2", FLOAT, 64, 3, 224, 224),
    "RegNet-Y, f16 x 64": vision("regnet_y_400mf", HALF, 64, 3, 224, 224),
    "ShuffleNet v2, f16 x 64": vision("shufflenet_v2_x1_0", HALF, 64, 3, 224, 224),
    "SqueezeNet, bf16 x 64": vision("squeezenet1_1", BRAIN, 64, 3, 224, 224),
    "VGG-11, f16 x 1": vision("vgg11_bn", HALF, 1, 3, 224, 224),
    "MLP-Mixer, f16 x 64": vision("timm/mixer_s16_224", HALF, 64, 3, 224, 224),
    "PoolFormer, f32 x 64": vision("timm/poolformer_s12", FLOAT, 64, 3, 224, 224),
    "MobileViT, f16 x 1": vision("timm/mobilevit_xxs", HALF, 1, 3, 256, 256),
    "DeBERTa v2, f32 x 1": hugging_face(
        "DebertaV2Model",
        FLOAT,
        tokens(1, 256),
        num_hidden_layers=2,
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        position_buckets=256,
        vocab_size=1000,
    ),
    "GPT-2, bf16 x 64": hugging_face("GPT2LMHeadModel", BRAIN, tokens(64, 128), n_layer=3, use_cache=False),
}
_SMALL_EXPERTS = _EXPERTS | {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
EXPERTS = {
    "Mixtral, one token": hugging_face("MixtralForCausalLM", BRAIN, tokens(1, 1), **_EXPERTS),
    "64 experts, 1024 tokens": hugging_face("Qwen3MoeForCausalLM", BRAIN, tokens(2, 512), **_SMALL_EXPERTS),
    "64 experts, one token": hugging_face("Qwen3MoeForCausalLM", BRAIN, tokens(1, 1), **_SMALL_EXPERTS),
}


class Step(torch.nn.Module):
    """One token after `context` others in a static cache. The step is taken back, so it can be repeated."""

    def __init__(self, model, batch, context):
        import transformers

        super().__init__()
        self.model, self.cache = model, transformers.StaticCache(model.config, context + 8)
        model(torch.randint(5, 1000, (batch, context)), past_key_values=self.cache, logits_to_keep=1)

    def forward(self, tokens):
        logits = self.model(tokens, past_key_values=self.cache).logits
        for layer in self.cache.layers:
            layer.cumulative_length.sub_(1)
            if layer.is_sliding:
                layer.cumulative_length_int -= 1
        return logits

    def float(self):
        for layer in self.cache.layers:
            layer.keys, layer.values = layer.keys.float(), layer.values.float()
        return super().float()


def step(name, batch, **config):
    def make():
        return Step(transformer(name, HALF, **config), batch, 1024), (torch.randint(5, 1000, (batch, 1)),), {}

    return make


_LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
STEPS = {
    "Llama 1B, one token": step("LlamaForCausalLM", 1, **_LLAMA_1B),
    "Llama 1B, a token each for 16": step("LlamaForCausalLM", 16, **_LLAMA_1B),
    "Qwen3, one token": step("Qwen3ForCausalLM", 1, **_LLAMA_1B),
    "Gemma 2, one token": step("Gemma2ForCausalLM", 1, **_LLAMA_1B),
}
