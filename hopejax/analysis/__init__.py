"""Loading, evaluation, prediction, export and plots for trained models.

The plotting modules import matplotlib, so they must be imported explicitly. In the examples,
`runs/example` is a small dense network trained on Fashion-MNIST, and `clothes` is an image
directory with the classes Bag and Trouser.
"""

from hopejax.inference.evaluation import Evaluation, evaluate
from hopejax.inference.export import export_model
from hopejax.inference.finetuning import plan_finetuning
from hopejax.inference.hub_directory import export_directory
from hopejax.inference.model import TrainedModel, load_model
from hopejax.inference.onnx_file import export_onnx
from hopejax.inference.prediction import Prediction, predict_files
from hopejax.inference.safetensors_file import export_safetensors

__all__ = [
    "Evaluation",
    "Prediction",
    "TrainedModel",
    "evaluate",
    "export_directory",
    "export_model",
    "export_onnx",
    "export_safetensors",
    "load_model",
    "plan_finetuning",
    "predict_files",
]
