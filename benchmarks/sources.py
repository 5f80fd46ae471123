"""Compares unconverted networks with timm, torchvision and transformers, from file to logits.

python benchmarks/sources.py IMAGES [SOURCE ...]

IMAGES is a directory of at least 5 photos. A SOURCE is a model on huggingface.co, or LIBRARY:NAME
for random weights. It needs timm and transformers, here or where --torch-python names.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from PIL import ExifTags, Image
from reporting import print_header, print_row

from hopejax.analysis import load_model
from hopejax.conversion import convert
from hopejax.data import find_images
from hopejax.inference.model import NO_CLASSIFIER

IMAGE_COUNT = 6
SOURCES = """
    timm/resnet34.tv_in1k timm/resnet50.a1_in1k microsoft/resnet-50 timm/vgg16.tv_in1k
    google/vit-base-patch16-224 facebook/dinov2-small
    timm:vgg11_bn timm:vgg19 timm:resnet152 timm:vit_tiny_patch16_224
    timm:deit_tiny_distilled_patch16_224 timm:deit3_small_patch16_224
    timm:vit_small_patch14_reg4_dinov2
    torchvision:vgg13_bn torchvision:resnet101 torchvision:vit_b_32
    transformers:ResNetForImageClassification transformers:ResNetModel
    transformers:ViTForImageClassification transformers:ViTModel
    transformers:DeiTForImageClassification transformers:DeiTForImageClassificationWithTeacher
    transformers:Dinov2ForImageClassification
    transformers:Dinov2WithRegistersForImageClassification
""".split()  # noqa: SIM905


def is_plain_image(file: Path) -> bool:
    """Returns whether `file` has no ICC profile or EXIF orientation, which only hopejax applies."""
    with Image.open(file) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return orientation == 1 and "icc_profile" not in image.info


def compare_source(source: str, files: list[Path], directory: Path) -> None:
    """Prints the largest differences from the source library. Each side reads `files` itself."""
    expected = np.load(directory / "expected.npz")
    convert(directory if ":" in source else source, files, directory / "run", compute=1, holdout=0)
    model = load_model(directory / "run")
    pixels = np.stack([model.read(file) for file in files])
    inputs = model.predictor.normalize(pixels)
    if model.class_names == NO_CLASSIFIER:
        output_name = "features"
        outputs = jax.jit(model.adapter.compute_features)(model.predictor.variables, inputs)
    else:
        output_name = "logits"
        outputs = model(pixels)
    print_row(
        source,
        f"{np.abs(inputs - expected['inputs']).max():.0e}",
        output_name,
        f"{np.abs(expected['outputs']).max():.2g}",
        f"{np.abs(outputs - expected['outputs']).max():.0e}",
    )
    jax.clear_caches()  # Each compiled network holds its weights.


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("images")
    parser.add_argument("sources", nargs="*", default=SOURCES)
    parser.add_argument("--torch-python", default=sys.executable)
    arguments = parser.parse_args()
    files = list(
        itertools.islice(filter(is_plain_image, find_images(arguments.images)), IMAGE_COUNT)
    )
    script = Path(__file__).with_name("torch_sources.py")
    with tempfile.TemporaryDirectory() as directory:
        command = [arguments.torch_python, script, directory, ",".join(arguments.sources), *files]
        subprocess.run(command, check=True)
        print_header("source", "input difference", "outputs", "largest output", "output difference")
        for index, source in enumerate(arguments.sources):
            compare_source(source, files, Path(directory, str(index)))


if __name__ == "__main__":
    main()
