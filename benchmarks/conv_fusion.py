"""Times VGG-16's training step with XLA's cuDNN convolution fusion on and off, against PyTorch.

    python benchmarks/conv_fusion.py --rounds=3 --config.batch_size=128

The three run in separate processes with interleaved rounds, as in compare.py. The XLA flag has no
effect on a CPU.
"""

import argparse
import os
import sys
import tempfile

from compare import create_case, run_comparison

from hopejax.commands import dispatch

FUSION_FLAG = "--xla_gpu_experimental_enable_conv_fusion"
STEPS_PER_ROUND = 20


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--torch-python", default=sys.executable, help="Interpreter with PyTorch.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--skip", nargs="+", default=[], help="Skip the cases whose name contains one of these."
    )
    parser.set_defaults(jax_python=[sys.executable])
    overrides, argv = dispatch.extract_config_overrides(sys.argv[1:])
    options = parser.parse_args(argv)
    changes = {"dtype": "bfloat16", "batch_size": 128} | overrides
    case = create_case("bare_steps", STEPS_PER_ROUND, "imagenet_vgg16_hope", **changes)

    cases = {}
    for name, value in {"fusion on": "true", "fusion off": "false"}.items():
        xla_flags = f"{os.environ.get('XLA_FLAGS', '')} {FUSION_FLAG}={value}"
        cases[name] = case | {"environment": {"XLA_FLAGS": xla_flags}}
    cases["torch compiled"] = case | {"mode": "default"}
    pairs = [("fusion on", "fusion off"), ("fusion on", "torch"), ("fusion off", "torch")]
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share one GPU.
    with tempfile.TemporaryDirectory() as options.temporary_directory:
        run_comparison(f"VGG-16, batch {case['batch_size']}", cases, pairs, options)


if __name__ == "__main__":
    main()
