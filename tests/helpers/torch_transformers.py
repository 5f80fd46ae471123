"""Tiny vision transformers under three libraries' names, and a NumPy reference of their outputs."""

import json
import math

import numpy as np

from tests.helpers.torch_checkpoints import MEAN, STDDEV, create_timm_config, write_checkpoint

FEATURES = 12
HEADS = 3
DEPTH = 2
PATCH_SIZE = 8
GRID_SIZE = 4
CLASS_COUNT = 5
PROCESSOR = {"size": 32, "image_mean": MEAN, "image_std": STDDEV}

# Substrings of timm's keys, with their replacements in the other libraries.
TORCHVISION_NAMES = {
    "blocks.": "encoder.layers.encoder_layer_",
    "attn.qkv.": "self_attention.in_proj_",
    "attn.proj": "self_attention.out_proj",
    "norm.": "encoder.ln.",
    "norm": "ln_",
    "fc1": "0",
    "fc2": "3",
    "patch_embed.proj": "conv_proj",
    "cls_token": "class_token",
    "pos_embed": "encoder.pos_embedding",
    "head": "heads.head",
}
DINOV2_NAMES = {
    "blocks.": "encoder.layer.",
    "attn.proj": "attention.output.dense",
    "attn.": "attention.attention.",
    "norm.": "layernorm.",
    "ls1.gamma": "layer_scale1.lambda1",
    "ls2.gamma": "layer_scale2.lambda1",
    "patch_embed.proj": "embeddings.patch_embeddings.projection",
    "cls_token": "embeddings.cls_token",
    "dist_token": "embeddings.distillation_token",
    "reg_token": "embeddings.register_tokens",
    "pos_embed": "embeddings.position_embeddings",
    "head_dist": "distillation_classifier",
    "head": "classifier",
}
VIT_NAMES = DINOV2_NAMES | {
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}


def create_transformer_state_dict(
    *, heads=("head",), head_features=FEATURES, tokens=(), embedded_tokens=1, is_dinov2=False
):
    """Creates a state dict with timm's keys. `is_dinov2` adds layer scales and a gated MLP."""
    rng = np.random.default_rng(0)
    shapes = {
        "cls_token": (1, 1, FEATURES),
        "pos_embed": (1, embedded_tokens + GRID_SIZE**2, FEATURES),
        **{name: (1, count, FEATURES) for name, count in dict(tokens).items()},
    }
    weight_shapes = {"patch_embed.proj": (FEATURES, 3, PATCH_SIZE, PATCH_SIZE), "norm": (FEATURES,)}
    weight_shapes |= dict.fromkeys(heads, (CLASS_COUNT, head_features))
    for index in range(DEPTH):
        block = f"blocks.{index}"
        weight_shapes |= {
            f"{block}.norm1": (FEATURES,),
            f"{block}.attn.qkv": (3 * FEATURES, FEATURES),
            f"{block}.attn.proj": (FEATURES, FEATURES),
            f"{block}.norm2": (FEATURES,),
            f"{block}.mlp.fc1": (40 if is_dinov2 else 20, FEATURES),
            f"{block}.mlp.fc2": (FEATURES, 20),
        }
        if is_dinov2:
            shapes |= dict.fromkeys([f"{block}.ls1.gamma", f"{block}.ls2.gamma"], (FEATURES,))
    tensors = {key: rng.normal(0, 0.5, shape) for key, shape in shapes.items()}
    for name, shape in weight_shapes.items():
        tensors[f"{name}.weight"] = rng.normal(0, math.prod(shape[1:]) ** -0.5, shape)
        tensors[f"{name}.bias"] = rng.normal(0, 0.2, shape[0])
    return {key: np.float32(tensor) for key, tensor in tensors.items()}


def rename_state_dict(tensors, names, backbone_prefix=""):
    """Applies the replacements `names`, and splits a "qkv" that remains into three tensors."""
    renamed = {}
    for key, tensor in tensors.items():
        prefix = "" if key.startswith("head") else backbone_prefix
        for old, new in names.items():
            key = key.replace(old, new)
        if "qkv" not in key:
            renamed[prefix + key] = tensor
            continue
        for name, part in zip(["query", "key", "value"], np.split(tensor, 3), strict=True):
            renamed[prefix + key.replace("qkv", name)] = part
    return renamed


def create_timm_transformer_config(**fields):
    return create_timm_config(**{"architecture": "vit_tiny_patch16_224"} | fields)


def write_transformers_checkpoint(directory, tensors=None, processor=PROCESSOR, **fields):
    """Writes a transformers checkpoint. The default is a ViT with a classifier."""
    tensors = tensors or rename_state_dict(create_transformer_state_dict(), VIT_NAMES, "vit.")
    config = {"model_type": "vit", "num_attention_heads": HEADS, "num_hidden_layers": DEPTH}
    write_checkpoint(directory, tensors, config | fields)
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return directory


def compute_interpolation_matrix(size, new_size, antialias):
    """Evaluates Keys' cubic kernel, with the parameters and the borders of PyTorch's."""
    a = -0.5 if antialias else -0.75
    scale = size / new_size
    taps = np.arange(size) if antialias else np.arange(-2, size + 2)
    centers = (np.arange(new_size)[:, None] + 0.5) * scale - 0.5
    x = np.abs(taps - centers) / (max(scale, 1) if antialias else 1)
    inner = (a + 2) * x**3 - (a + 3) * x**2 + 1
    weights = np.select([x < 1, x < 2], [inner, a * (x**3 - 5 * x**2 + 8 * x - 4)])
    return weights / weights.sum(1, keepdims=True) @ np.eye(size)[taps.clip(0, size - 1)]


def compute_transformer_features(
    tensors, pixels, *, pooling="token", heads=HEADS, epsilon=1e-6, antialias=True
):
    """Computes the inputs of the classifier, for a state dict with timm's keys."""

    def apply_dense(x, name):
        weight = tensors[f"{name}.weight"]
        return x @ weight.reshape(len(weight), -1).T + tensors[f"{name}.bias"]

    def apply_norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    count, side = len(pixels), pixels.shape[1] // PATCH_SIZE
    x = ((pixels / 255 - MEAN) / STDDEV).reshape(count, side, PATCH_SIZE, side, PATCH_SIZE, 3)
    x = apply_dense(x.transpose(0, 1, 3, 5, 2, 4).reshape(count, side**2, -1), "patch_embed.proj")
    token_positions, grid = np.split(tensors["pos_embed"][0], [-(GRID_SIZE**2)])
    matrix = compute_interpolation_matrix(GRID_SIZE, side, antialias)
    x += np.kron(matrix, matrix) @ grid
    names = [name for name in ("cls_token", "dist_token", "reg_token") if name in tensors]
    tokens = np.concatenate([tensors[name] for name in names], 1).repeat(count, 0)
    x = np.concatenate([tokens, x], 1)
    x[:, : len(token_positions)] += token_positions

    for block in (f"blocks.{index}" for index in range(DEPTH)):
        qkv = apply_dense(apply_norm(x, f"{block}.norm1"), f"{block}.attn.qkv")
        query, key, value = qkv.reshape(count, -1, 3, heads, FEATURES // heads).transpose(
            2, 0, 3, 1, 4
        )
        weights = np.exp(query @ key.mT / math.sqrt(FEATURES / heads))
        y = (weights / weights.sum(-1, keepdims=True) @ value).swapaxes(1, 2).reshape(x.shape)
        x = x + apply_dense(y, f"{block}.attn.proj") * tensors.get(f"{block}.ls1.gamma", 1)
        y = apply_dense(apply_norm(x, f"{block}.norm2"), f"{block}.mlp.fc1")
        if f"{block}.ls2.gamma" in tensors:
            gate, y = np.split(y, 2, -1)
            y = y * gate / (1 + np.exp(-gate))
        else:
            y = y * (1 + np.vectorize(math.erf)(y / math.sqrt(2))) / 2
        x = x + apply_dense(y, f"{block}.mlp.fc2") * tensors.get(f"{block}.ls2.gamma", 1)

    if pooling == "mean":
        return apply_norm(x[:, -(side**2) :].mean(1), "norm")
    x = apply_norm(x, "norm")
    others = {"token": [], "two_tokens": [x[:, 1]], "token_and_mean": [x[:, -(side**2) :].mean(1)]}
    return np.hstack([x[:, 0], *others[pooling]])


def compute_transformer_logits(tensors, pixels, **options):
    heads = [name for name in ("head", "head_dist") if f"{name}.weight" in tensors]
    parts = np.hsplit(compute_transformer_features(tensors, pixels, **options), len(heads))
    logits = [
        features @ tensors[f"{name}.weight"].T + tensors[f"{name}.bias"]
        for name, features in zip(heads, parts, strict=True)
    ]
    return np.mean(logits, 0)
