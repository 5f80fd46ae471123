"""Convert a trained network to a HOPE network, using unlabelled calibration images."""

import argparse
from collections.abc import Sequence

from hopejax.conversion import convert, ranks, variants
from hopejax.conversion.pipeline import LayerChange
from hopejax.runs.directory import RunDirectory
from hopejax.support.text import escape_control_characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `hopejax convert` to `parser`."""
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="Run directory, safetensors file, or a VGG, ResNet, ViT, DeiT or DINOv2 on "
        "huggingface.co, such as timm/resnet50.a1_in1k or google/vit-base-patch16-224.",
    )
    parser.add_argument(
        "--images",
        required=True,
        metavar="DIR",
        help="Directory of calibration images, searched recursively.",
    )
    parser.add_argument("--workdir", required=True, metavar="DIR", help="Output run directory.")
    target_group = parser.add_mutually_exclusive_group(required=True)
    target_group.add_argument(
        "--variant", metavar="NAME", help=f"Target variant: one of {', '.join(variants.VARIANTS)}."
    )
    target_group.add_argument(
        "--compute",
        type=float,
        metavar="FRACTION",
        help="Target fraction of the source's multiply-adds, in (0, 1].",
    )
    parser.add_argument(
        "--steps",
        type=int,
        metavar="N",
        help="Number of distillation steps. 0 keeps the closed-form factorization "
        f"(default: {variants.DEFAULT_STEPS} with --variant, "
        f"{ranks.MAX_DEFAULT_STEPS} with --compute, or fewer for a large network).",
    )


def run_command(arguments: argparse.Namespace) -> None:
    """Converts `arguments.source`, and prints per-layer multiply-adds and the top-1 agreement."""
    layers, summary = convert(
        arguments.source,
        arguments.images,
        arguments.workdir,
        variant=arguments.variant,
        compute=arguments.compute,
        steps=arguments.steps,
    )
    _print_layer_costs(layers)
    if summary.agreement is not None:  # It is None for a network without a classifier.
        print(
            f"Top-1 agreement with the source: {summary.agreement:.1f}% on {summary.held_out} "
            "held-out images"
        )
    print(f"Run directory: {escape_control_characters(RunDirectory(arguments.workdir).path)}")


def _print_layer_costs(layers: Sequence[LayerChange]) -> None:
    """Prints a table of the multiply-adds of `layers`, after and before the conversion."""
    total_before = sum(layer.source_multiply_adds for layer in layers)
    total_after = sum(layer.multiply_adds for layer in layers)
    total = LayerChange("total", 0, None, total_before, total_after)
    width = max(len(layer.name) for layer in (*layers, total))
    print(
        f"{'layer':{width}}{'channels':>9}{'rank':>6}"
        f"{'multiply-adds':>17}{'in source':>17}{'ratio':>7}"
    )
    for name, channel_count, rank, before, after in (*layers, total):
        print(
            f"{name:{width}}{channel_count or '':>9}{rank or '':>6}"
            f"{after:17,}{before:17,}{after / before:7.0%}"
        )
