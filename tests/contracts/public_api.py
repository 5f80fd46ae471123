"""Describes the documented API as JSON, to compare it with that of a release.

After a release, `python -m tests.contracts.public_api` writes the new snapshot.
"""

import functools
import importlib
import inspect
import json
from pathlib import Path

SNAPSHOT_FILE = Path(__file__).with_name("public_api.json")
DOCUMENTED_NAMES = {
    "hopejax": """
        HopeConv HopeDense HopeMixture KernelAxes KernelStats OperatorPenalty Projection SignalStats
        SplitKernel TooManyFiltersWarning add_orthogonal_penalty filter_correlations fit_mixture
        hope mutual_coherence normalize_filters orthogonal_penalty orthogonal_penalty_grad
        orthogonality_report orthonormalize record_dynamics recorded_dynamics signal_stats
        soft_orthogonality split_kernel srip stiefel collapse_model distill_model factorize_model
    """,
    "hopejax.analysis": """
        Evaluation Prediction TrainedModel.apply TrainedModel.dynamics TrainedModel.projections
        TrainedModel.read TrainedModel.signal_stats evaluate export_model export_onnx
        export_safetensors load_model plan_finetuning predict_files
    """,
    "hopejax.analysis.dynamics": """
        mean_cosines patch_variance_loss plot_dynamics plot_floors trace_kernel
    """,
    "hopejax.analysis.kernel_plots": "animate_correlations plot_correlations plot_filters",
    "hopejax.analysis.report": "write_report",
    "hopejax.analysis.run_plots": "plot_augmentations plot_curves",
    "hopejax.analysis.training_dynamics": "plot_signal plot_training_dynamics",
    "hopejax.config": "load_config",
    "hopejax.conversion": "convert plan_transfer",
    "hopejax.data": "Batch Split.batches find_images from_arrays open_dataset read_image",
    "hopejax.errors": "HopejaxError",
    "hopejax.models": "Network layer_table",
    "hopejax.nnx": """
        HopeConv.__init__ HopeDense.__init__ Projection.__init__ collapse_model distill_model
        factorize_model get_ranks
    """,
    "hopejax.ops": "collapse_kernels collapsed_conv conv keep_freed_memory",
    "hopejax.penalty": "PENALTIES",
    "hopejax.recipes": "cifar cifar_fast fast imagenet mnist semi_supervised unsupervised",
    "hopejax.training": "Interrupted dry_run train_and_evaluate",
}
_UNDOCUMENTED_KEYWORDS = {"run_fingerprint"}


def list_parameters(path):
    """Returns the positional and the keyword parameters of "module:attribute"."""
    module_name, _, attribute = path.partition(":")
    value = functools.reduce(getattr, attribute.split("."), importlib.import_module(module_name))
    parameters = {"positional": [], "keyword": []}
    is_exception = isinstance(value, type) and issubclass(value, BaseException)
    if callable(value) and not is_exception:
        for name, parameter in inspect.signature(value).parameters.items():
            # Flax appends these to a module's fields, so they move when a field is added.
            is_flax_field = isinstance(value, type) and name in ("parent", "name")
            is_keyword = is_flax_field or parameter.kind == parameter.KEYWORD_ONLY
            if is_keyword and name not in _UNDOCUMENTED_KEYWORDS:
                parameters["keyword"].append(name)
            elif parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
                parameters["positional"].append(name)
    return parameters


def write_snapshot():
    lines = []
    for module_name, names in DOCUMENTED_NAMES.items():
        for name in names.split():
            path = f"{module_name}:{name}"
            lines.append(f" {json.dumps(path)}: {json.dumps(list_parameters(path))}")
    SNAPSHOT_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write_snapshot()
