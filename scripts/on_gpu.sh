#!/usr/bin/env bash
# Everything that needs a GPU, one stage per call, in order of priority:
#
#   1  multi            CIFAR-100's two Multi networks under the paper's recipe. Beside it, run:
#      tests            the operations, the penalty, resuming and exporting
#      library          stiefel, the dynamics and the unsupervised model, as tests
#   2  fp8              VGG-16's convolutions in FP8 against bfloat16, on an idle GPU
#      fusion           VGG-16's step with XLA's convolution fusion on and off, against PyTorch
#   3  fast             the three main networks under the fast recipe, over five seeds
#   4  augmented100     the same networks on CIFAR-100, under the paper's recipe with augmentation
#   5  paper            the same networks on CIFAR-10 under the paper's recipe, over five seeds
#      table4           the rest of Table 4
#      paper100         like paper, on CIFAR-100
#
# These repeat the measurements in docs/performance.md:
#
#      vgg              VGG-16's bare step against PyTorch
#      cifar            the CIFAR step against PyTorch, alone and with several runs on the card
#      imagenet DIR     the ImageNet command on the copy in DIR: a dry run, a kill and a resume
#      loader IMAGES    the input pipeline against PyTorch's, on more and more cores
#
# Further arguments go to the stage's command, such as --config.data_dir=DIR. Logs go to $OUT, and
# result files to $RESULTS. With JAX_PLATFORMS=cpu, a stage can be rehearsed without a GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
out=${OUT:-runs/gpu}
stage=${1:-}
shift || true
mkdir -p "$out"
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

run_sweep() { # Trains the trials without a result, so it can be repeated until all are done.
    python main.py sweep --workdir="${WORKDIR:-runs/sweep}" --results="${RESULTS:-results}" \
        --config.eval_every=50 "$@"
}
variants=(--grid "variant=single_hope_block,baseline,single_lin_block")

test_imagenet() {
    local run=(python main.py --config=configs/imagenet_vgg16_hope.py --config.data_dir="$1")
    local workdir
    run+=(--config.epochs=3 "${@:2}")
    workdir=$(mktemp -d)
    "${run[@]}" --dry-run
    "${run[@]}" --workdir="$workdir" &
    until ls "$workdir/checkpoints" 2>/dev/null | grep -qx '[0-9]*'; do kill -0 $! && sleep 0.5 || return; done
    kill -KILL $!
    wait $! || true
    "${run[@]}" --workdir="$workdir"
    cat "$workdir/metrics.jsonl"
    rm -r "$workdir"
}

case $stage in
multi) run_sweep --config=cifar100_hope --grid variant=multi_lin_blocks,multi_hope_blocks --seeds=1 "$@" ;;
tests)
    export JAX_PLATFORMS=${JAX_PLATFORMS:-cuda,cpu} XLA_PYTHON_CLIENT_PREALLOCATE=false
    exit_status=0 # the second group runs even if the first fails
    python -m pytest -q tests/core/test_penalties.py tests/training/test_trainer.py "$@" ||
        exit_status=$?
    # Their references would otherwise run in TF32. The penalty must be right without that help.
    JAX_DEFAULT_MATMUL_PRECISION=highest \
        python -m pytest -q tests/ops tests/models tests/test_augment.py \
        tests/inference/test_{export,onnx_file,safetensors_file}.py "$@"
    exit "$exit_status"
    ;;
library)
    JAX_PLATFORMS=${JAX_PLATFORMS:-cuda,cpu} XLA_PYTHON_CLIENT_PREALLOCATE=false \
        python -m pytest -q tests/transforms/test_{stiefel,monitoring}.py tests/unsupervised \
        tests/training/test_features.py "$@"
    ;;
fp8) python benchmarks/fp8.py "$@" ;;
fusion) python benchmarks/conv_fusion.py "$@" ;;
fast) run_sweep --config=cifar10_hope_fast "${variants[@]}" --seeds=5 "$@" ;;
augmented100) run_sweep --config=cifar100_hope --config.augment=true "${variants[@]}" --seeds=1 "$@" ;;
paper) run_sweep --config=cifar10_hope "${variants[@]}" --seeds=5 "$@" ;;
table4) run_sweep --table=4 --seeds=1 "$@" ;;
paper100) run_sweep --config=cifar100_hope "${variants[@]}" --seeds=5 "$@" ;;
vgg) python benchmarks/compare.py vgg --rounds 3 --skip max-autotune "$@" ;;
cifar) python benchmarks/compare.py cifar --only single --rounds 3 --skip float32 max-autotune "$@" ;;
imagenet) test_imagenet "$@" ;;
loader) python benchmarks/input_pipeline.py "$1" speed "${@:2}" ;;
*)
    sed -n '2,/^set /s/^# \?//p' "$0" >&2
    exit 2
    ;;
esac 2>&1 | tee -a "$out/$stage.log"
