"""Parsing of the command line, dispatch to a subcommand, and reporting of its errors."""

import argparse
import importlib
import logging
import os
import sys
import textwrap
import traceback
from collections import deque
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NoReturn, override

import jax
from tqdm.contrib.logging import logging_redirect_tqdm

from hopejax import versions
from hopejax.config import parse_value
from hopejax.config.fields import FIELDS
from hopejax.config.validation import TYPE_DESCRIPTIONS
from hopejax.data.loader import workers
from hopejax.errors import HopejaxError
from hopejax.support.text import escape_control_characters
from hopejax.training.process_setup import configure_process
from hopejax.training.stopping import is_out_of_memory

_COMMAND_SUMMARIES = {
    "train": "Fine-tune a pretrained network on an image directory.",
    "evaluate": "Compute a run's classification error on a dataset.",
    "predict": "Classify image files.",
    "finetune": "Fine-tune a run's network on another dataset.",
    "convert": "Convert a pretrained network or a run to a HOPE network.",
    "export": "Export a run to ONNX, safetensors, jax.export or the Hugging Face Hub's layout.",
    "report": "Write an HTML report on one or more runs.",
    "sweep": "Train a table of the paper, or a config grid, over seeds.",
}
_OVERRIDES_HELP = "--config.FIELD=VALUE overrides a config field, as in --config.epochs=10."
_DEFAULT_COMMAND = "train"
_SIGINT_EXIT_STATUS = 130
_SIGPIPE_EXIT_STATUS = 141
_HELP_WIDTH = 100
_FIELD_HELP_INDENT = " " * 29

logger = logging.getLogger("hopejax")


class _ArgumentParser(argparse.ArgumentParser):
    """An argument parser that raises `HopejaxError` on a usage error instead of exiting."""

    def error(self, message: str) -> NoReturn:
        """Raises `HopejaxError` with `message` instead of printing the usage and exiting."""
        raise HopejaxError(f"{message} (see {self.prog} --help)")


class _VersionAction(argparse.Action):
    """An argparse action that prints the version and the Git commit, which it looks up lazily."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"hopejax {versions.VERSION} (commit {versions.get_commit()})")
        parser.exit()


def _format_command_help() -> str:
    lines = ["\ncommands:"]
    for name, summary in _COMMAND_SUMMARIES.items():
        lines.append(f"  hopejax {name:9} {summary}")
    return "\n".join(lines)


def _format_field_help() -> str:
    lines = ["\nconfig fields, with the values of cifar10_hope:"]
    for name, field in FIELDS.items():
        lines.append(_wrap_field_help(field.help, label=f"  {name}={field.default} "))
        if field.validator:
            expected = field.validator.requirement
            if field.value_type is not str:
                expected = f"{TYPE_DESCRIPTIONS[field.value_type]} {expected}"
            lines.append(_wrap_field_help(f"Must be {expected}."))
    return "\n".join(lines)


def _wrap_field_help(text: str, label: str = "") -> str:
    """Formats one entry of the config field list in --help: `label`, then line-wrapped `text`."""
    return textwrap.fill(
        text,
        _HELP_WIDTH,
        initial_indent=label.ljust(len(_FIELD_HELP_INDENT)),
        subsequent_indent=_FIELD_HELP_INDENT,
    )


def extract_config_overrides(argv: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Separates the config overrides in `argv` from the other arguments.

    An override is `--config.FIELD=VALUE`, `--config.FIELD VALUE`, or `--config.FIELD` for True.

    Returns:
        The parsed value of each overridden field, and the other arguments in their order.
    """
    overrides = {}
    other_arguments = []
    queue = deque(argv)
    while queue:
        argument = queue.popleft()
        if not argument.startswith("--config."):
            other_arguments.append(argument)
            continue
        field, separator, value = argument.removeprefix("--config.").partition("=")
        if not separator:
            has_value = queue and not queue[0].startswith("--")
            value = queue.popleft() if has_value else "true"
        overrides[field] = parse_value(field, value)
    return overrides, other_arguments


def get_command_name(argv: Sequence[str]) -> str:
    """Returns the subcommand that `argv` starts with, or "train" if it starts with none."""
    return argv[0] if argv and argv[0] in _COMMAND_SUMMARIES else _DEFAULT_COMMAND


def import_command(name: str) -> ModuleType:
    """Imports and returns the module of the subcommand `name`."""
    return importlib.import_module(f"hopejax.commands.{name}")


def parse_arguments(argv: Sequence[str]) -> tuple[ModuleType, argparse.Namespace]:
    """Parses `argv`, the command line without the program name.

    Returns:
        The module of the selected subcommand, and the arguments for its `run_command`.

    Raises:
        HopejaxError: If an argument is unknown, missing or invalid.
    """
    name = get_command_name(argv)
    command = import_command(name)
    has_command_name = name in argv[:1]
    accepts_overrides = getattr(command, "ACCEPTS_CONFIG_OVERRIDES", False)

    description = [(command.__doc__ or "").strip()]
    epilog = [_OVERRIDES_HELP] if accepts_overrides else []
    if not has_command_name:
        description.append(_format_command_help())
        epilog.append(_format_field_help())
    elif accepts_overrides:
        epilog.append("hopejax --help lists the fields.")
    parser = _ArgumentParser(
        prog=f"hopejax {name}" if has_command_name else "hopejax",
        description="\n".join(description),
        epilog="\n".join(epilog),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    if has_command_name:
        argv = argv[1:]
    else:
        parser.add_argument(
            "--version", action=_VersionAction, nargs=0, help="Print the version and the commit."
        )
    command.add_arguments(parser)

    overrides: dict[str, Any] = {}
    if accepts_overrides:
        overrides, argv = extract_config_overrides(argv)
    return command, parser.parse_args(argv, argparse.Namespace(config_overrides=overrides))


def run_command(argv: Sequence[str]) -> int:
    """Runs the command line `argv`, and returns the exit status.

    User errors, I/O errors, out-of-memory errors and multi-host failures are printed to stderr
    without a traceback. Other exceptions propagate.
    """
    try:
        with logging_redirect_tqdm([logger]):
            command, arguments = parse_arguments(argv)
            command.run_command(arguments)
        jax.distributed.shutdown()  # This is a barrier in multi-host training.
        sys.stdout.flush()
    except BrokenPipeError:  # The reader exited, as in `hopejax predict ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGPIPE_EXIT_STATUS
    except (HopejaxError, OSError) as error:
        if hasattr(error, "exit_status"):
            # All hosts are interrupted, and host 0 may still be saving.
            jax.distributed.shutdown()
        print(f"hopejax: {escape_control_characters(error)}", file=sys.stderr)
        return getattr(error, "exit_status", 1)
    except KeyboardInterrupt:
        return _SIGINT_EXIT_STATUS
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        if is_out_of_memory(error):
            advice = "Out of memory. Increase config.accumulation or decrease config.batch_size."
        elif jax.distributed.is_initialized():
            advice = "Distributed error, probably because another host exited. Restart all hosts."
        else:
            raise
        cause = str(error).partition("\n")[0] or type(error).__name__
        print(f"hopejax: {advice} ({escape_control_characters(cause)})", file=sys.stderr)
        return 1
    return 0


class _EscapingFormatter(logging.Formatter):
    """A log formatter that escapes control characters, such as those in file or class names."""

    @override
    def formatMessage(self, record: logging.LogRecord) -> str:
        """Formats `record`, with control characters escaped."""
        return escape_control_characters(super().formatMessage(record))


def main(argv: Sequence[str]) -> NoReturn:
    """Configures the process, runs the command line `argv`, and exits with its status."""
    log_handler = logging.StreamHandler()
    log_handler.setFormatter(_EscapingFormatter())
    configure_process(log_handler)
    try:
        exit_status = run_command(argv)
    except Exception:  # Even after a bug, this host must exit so that the others do not block.
        for line in traceback.format_exc().rstrip().split("\n"):
            print(escape_control_characters(line), file=sys.stderr)
        exit_status = 1
    if jax.distributed.is_initialized():
        workers.shut_down_workers()
        sys.stderr.flush()
        os._exit(exit_status)  # `sys.exit` would block on hosts that may have exited.
    sys.exit(exit_status)
