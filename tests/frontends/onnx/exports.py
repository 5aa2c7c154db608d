"""Small models with random weights, exported by torch as people export real ones."""

import io
import warnings

import numpy as np
import torch
import transformers as hf
from torch import nn
from torch.nn.functional import interpolate as resize

TEXT = {"vocab_size": 97, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
TOKENS = {"input_ids": ("batch", "tokens"), "attention_mask": ("batch", "tokens")}
IMAGES = {"pixel_values": ("batch", 3, "height", "width")}
SQUARES = {"pixel_values": ("batch", 3, 32, 32)}


class Detector(nn.Module):
    """YOLO's parts: split blocks, pyramid pooling, upsampling, and boxes decoded on a grid."""

    def __init__(self):
        super().__init__()
        sizes = [(3, 16, 3, 2, 1), (8, 8, 3, 1, 1), (24, 16, 3, 2, 1), (32, 16, 1), (32, 20, 1)]
        self.layers = nn.ModuleList(nn.Sequential(nn.Conv2d(*s), nn.BatchNorm2d(s[1]), nn.SiLU()) for s in sizes)

    def forward(self, pixel_values):
        stem, inner, down, pyramid, head = self.layers
        a, b = (fine := stem(pixel_values)).chunk(2, 1)
        coarse = down(torch.cat([a, b, b + inner(b)], 1))
        coarse = pyramid(torch.cat([coarse, nn.functional.max_pool2d(coarse, 5, 1, 2)], 1))
        x = head(torch.cat([resize(coarse, scale_factor=2), fine], 1))
        grid = torch.stack(torch.meshgrid(*(torch.arange(n) + 0.5 for n in x.shape[2:]), indexing="ij")).view(1, 2, -1)
        boxes, scores = x.flatten(2).split([16, 4], 1)
        near, far = (boxes.view(x.shape[0], 4, 4, -1).softmax(2) * torch.arange(4.0)[:, None]).sum(2).chunk(2, 1)
        mask = resize(x, pixel_values.shape[2:], mode="bilinear")
        return torch.cat([grid - near, grid + far, scores.sigmoid()], 1), mask, resize(pixel_values, coarse.shape[2:])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.gru = nn.Embedding(97, 16), nn.GRU(32, 16, batch_first=True)
        self.lstm = nn.LSTM(16, 16, 2, batch_first=True, bidirectional=True)

    def forward(self, input_ids, attention_mask):
        x, (_, cell) = self.lstm(self.words(input_ids) * attention_mask[..., None])
        return self.gru(x)[0].log_softmax(-1), cell


MODELS = {
    "gpt2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**TEXT, use_cache=False)), TOKENS),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, num_key_value_heads=2, use_cache=False)), TOKENS),
    "vit": (lambda: hf.ViTModel(hf.ViTConfig(**TEXT, image_size=32, patch_size=8)), SQUARES),
    "resnet": (lambda: hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])), IMAGES),
    "mobilenet": (lambda: hf.MobileNetV2Model(hf.MobileNetV2Config(depth_multiplier=0.1)), SQUARES),
    "detector": (Detector, IMAGES),
    "tagger": (Tagger, TOKENS),
}


class _Positional(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        results = self.model(**dict(zip(self.names, inputs)))
        return results if isinstance(results, tuple) else results.to_tuple()


class _Decoder(nn.Module):
    """Takes and returns its cache as plain tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask, positions, *past):
        cache = hf.DynamicCache(zip(past[::2], past[1::2]))
        logits = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))


def decoder_feeds(batch, tokens, past):
    """All rows but the first are padded on the left."""
    rng, mask = np.random.default_rng(0), np.ones((batch, past + tokens), np.int64)
    mask[1:, : (past + tokens) // 3] = 0
    positions = np.tile(np.arange(past, past + tokens), (batch, 1))
    cache = {f"past{n}": rng.standard_normal((batch, 2, past, 8), np.float32) for n in range(4)}
    return {"ids": rng.integers(97, size=(batch, tokens)), "mask": mask, "positions": positions, **cache}


def decoder(attention):
    """The bytes of a Llama with its cache, whose attention is "sdpa" or "eager"."""
    torch.manual_seed(0)
    config = hf.LlamaConfig(**TEXT, num_key_value_heads=2, attn_implementation=attention, initializer_range=0.2)
    given, file = decoder_feeds(2, 3, 5), io.BytesIO()
    axes = {name: {0: "batch", x.ndim // 2: "?"} for name, x in given.items()}
    with warnings.catch_warnings(action="ignore"):
        settings = {"input_names": list(given), "dynamic_axes": axes, "opset_version": 17, "dynamo": False}
        model = _Decoder(hf.LlamaForCausalLM(config)).eval()
        torch.onnx.export(model, tuple(map(torch.from_numpy, given.values())), file, **settings)
    return file.getvalue()


def feeds(shapes, **sizes):
    rng, sizes = np.random.default_rng(0), {"batch": 2, "tokens": 7, "height": 32, "width": 24} | sizes
    made = {name: rng.standard_normal([sizes.get(n, n) for n in shape], np.float32) for name, shape in shapes.items()}
    if "input_ids" in made:
        made["input_ids"] = rng.integers(3, 97, made["input_ids"].shape)
        made["attention_mask"] = np.ones_like(made["input_ids"])
        made["attention_mask"][1:, -2:] = 0
    return made


def tiny(name):
    """The model's bytes, and its inputs' shapes. Its biases and scales are random too."""
    torch.manual_seed(0)
    make, shapes = MODELS[name]
    model = make().requires_grad_(False)
    for vector in (each for each in model.parameters() if each.ndim == 1):
        vector += torch.randn_like(vector) / 10
    return exported(model, shapes), shapes


def exported(model, shapes, opset=17):
    """The bytes of an ONNX file. Names in `shapes` are symbolic."""
    model, file = _Positional(model, list(shapes)).eval(), io.BytesIO()
    axes = {name: {axis: n for axis, n in enumerate(shape) if isinstance(n, str)} for name, shape in shapes.items()}
    example = tuple(map(torch.from_numpy, feeds(shapes).values()))
    with warnings.catch_warnings(action="ignore"):
        settings = {"input_names": list(shapes), "dynamic_axes": axes, "opset_version": opset, "dynamo": False}
        torch.onnx.export(model, example, file, **settings)
    return file.getvalue()
