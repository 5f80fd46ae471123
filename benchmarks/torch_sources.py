"""The PyTorch worker of sources.py. It requires timm and transformers, but not JAX.

python torch_sources.py DIRECTORY SOURCE[,SOURCE...] IMAGE...

It writes each source's preprocessed images and outputs to DIRECTORY/INDEX/expected.npz. A SOURCE
of the form LIBRARY:NAME is initialized randomly, and its checkpoint is written there too.
"""

import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from PIL import Image

SMALL_TRANSFORMER = {"hidden_size": 192, "num_attention_heads": 4, "num_hidden_layers": 3}
# For each random transformers model: the arguments of its config, and its image processor.
TRANSFORMERS_MODELS = {
    "ResNetForImageClassification": (
        {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]},
        transformers.ConvNextImageProcessorPil(size={"shortest_edge": 384}),
    ),
    "ResNetModel": (
        {"depths": [3, 4, 23, 3]},
        transformers.ConvNextImageProcessorPil(size={"shortest_edge": 160}, crop_pct=0.9),
    ),
    "ViTForImageClassification": (
        SMALL_TRANSFORMER | {"hidden_act": "gelu_new", "qkv_bias": False, "layer_norm_eps": 0.01},
        transformers.ViTImageProcessorPil(do_normalize=False, resample=1),
    ),
    "ViTModel": (SMALL_TRANSFORMER, transformers.ViTImageProcessorPil()),
    "DeiTForImageClassification": (SMALL_TRANSFORMER, transformers.DeiTImageProcessorPil()),
    "DeiTForImageClassificationWithTeacher": (
        SMALL_TRANSFORMER,
        transformers.DeiTImageProcessorPil(),
    ),
    "Dinov2ForImageClassification": (
        SMALL_TRANSFORMER | {"use_swiglu_ffn": True, "image_size": 140},
        transformers.BitImageProcessorPil(),
    ),
    "Dinov2WithRegistersForImageClassification": (
        SMALL_TRANSFORMER | {"image_size": 512},
        transformers.BitImageProcessorPil(),
    ),
}


def randomize_model(model: torch.nn.Module) -> None:
    """Perturbs all weights but the kernels, so that no bias or scale can be lost unnoticed."""
    for name, tensor in model.state_dict().items():
        if "token" in name or "pos" in name or name.endswith(("bias", "running_mean")):
            tensor.normal_(0, 0.1)
        elif tensor.ndim == 1:
            tensor.uniform_(0.3, 0.9)


def run_timm(name: str, images: list, directory: Path | None) -> tuple:
    model = timm.create_model(name, pretrained=not directory).eval()
    if directory:
        randomize_model(model)
        timm.models.save_for_hf(model, directory, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    inputs = torch.stack([transform(image) for image in images])
    return inputs, model(inputs)


def run_torchvision(name: str, images: list, directory: Path) -> tuple:
    model = torchvision.models.get_model(name).eval()
    randomize_model(model)
    if name.startswith("vit"):
        model.heads.head.weight.normal_(0, 0.02)  # It is initialized to zero.
    safetensors.torch.save_model(model, directory / "model.safetensors")
    transform = torchvision.models.get_model_weights(name).IMAGENET1K_V1.transforms()
    inputs = torch.stack([transform(image) for image in images])
    return inputs, model(inputs)


def run_transformers(name: str, images: list, directory: Path | None) -> tuple:
    if directory:
        options, processor = TRANSFORMERS_MODELS[name]
        model_type = getattr(transformers, name)
        model = model_type(model_type.config_class(num_labels=10, **options))
        randomize_model(model)
        model.save_pretrained(directory)
        processor.save_pretrained(directory)
    else:
        (type_name,) = transformers.AutoConfig.from_pretrained(name).architectures
        model = getattr(transformers, type_name).from_pretrained(name, use_kernels=False)
        processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    inputs = processor(images, return_tensors="pt").pixel_values
    outputs = model.eval()(inputs)
    if "logits" in outputs:
        return inputs, outputs.logits
    states = outputs.last_hidden_state
    return inputs, states[:, 0] if states.ndim == 3 else states.mean((2, 3))


def write_expected_arrays(source: str, images: list, directory: Path) -> None:
    directory.mkdir()
    run_fns = {"timm": run_timm, "torchvision": run_torchvision, "transformers": run_transformers}
    library, _, name = source.rpartition(":")
    torch.manual_seed(0)
    with torch.no_grad():
        if library:
            inputs, outputs = run_fns[library](name, images, directory)
        elif name.startswith("timm/"):
            inputs, outputs = run_timm(f"hf-hub:{name}", images, None)
        else:
            inputs, outputs = run_transformers(name, images, None)
    np.savez(directory / "expected.npz", inputs=inputs.permute(0, 2, 3, 1), outputs=outputs)


def main() -> None:
    directory, sources, *files = sys.argv[1:]
    images = [Image.open(file).convert("RGB") for file in files]
    for index, source in enumerate(sources.split(",")):
        write_expected_arrays(source, images, Path(directory, str(index)))


if __name__ == "__main__":
    main()
