"""The keyword arguments that select a model's evaluation or training mode."""

import inspect
from collections.abc import Callable
from typing import Any

TRAIN_PARAMETER_NAMES = ("train", "training", "is_training")
EVAL_PARAMETER_NAMES = ("deterministic", "use_running_average")


def get_mode_kwargs(method: Callable[..., Any], *, train: bool) -> dict[str, bool]:
    """Returns the value of each mode argument of `method`, for training if `train` is True."""
    parameters = inspect.signature(method).parameters
    kwargs = dict.fromkeys(TRAIN_PARAMETER_NAMES, train)
    kwargs |= dict.fromkeys(EVAL_PARAMETER_NAMES, not train)
    return {name: value for name, value in kwargs.items() if name in parameters}


def add_evaluation_kwargs(
    method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Returns `kwargs` plus the evaluation-mode arguments of `method`, such as `train=False`.

    Arguments that `args` or `kwargs` already specify are not added.
    """
    if not inspect.ismethod(method):  # An unbound method also takes the module.
        args = (None, *args)
    given_names = inspect.signature(method).bind_partial(*args).arguments
    defaults = get_mode_kwargs(method, train=False)
    return {name: defaults[name] for name in defaults if name not in given_names} | kwargs
