"""Argument parsing, help and error reporting of the command line."""

import contextlib
import logging
import os
import warnings
from pathlib import Path
from unittest import mock

import jax
import pytest

from hopejax import versions
from hopejax.commands import dispatch, train
from tests.helpers.processes import CommandProcess
from tests.helpers.runs import read_file_contents

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("--hosts=2", "must be given together, got --coordinator=None, --hosts=2"),
        ("--coordinator=127.0.0.1 --hosts=2 --host-index=0", "HOST:PORT"),
        ("--coordinator=127.0.0.1:70000 --hosts=2 --host-index=0", "HOST:PORT"),
        (
            "--coordinator=127.0.0.1:4000 --hosts=2 --host-index=2",
            "must be in [0, 2) for --hosts=2, got 2",
        ),
        ("--workdri=x", "unrecognized arguments: --workdri"),
        ("--config.epohcs=3", "Did you mean epochs?"),
        ("--workdir=gs://bucket/run", "is a URL"),
        ("--config.dataset=s3://bucket/pets", "is a URL"),
        ("--profile=gs://bucket/trace", "is a URL"),
        ("sweep --table=4 --results=gs://bucket/results", "is a URL"),
        ("report gs://bucket/run", "is a URL"),
        ("export run --output=gs://bucket/model", "is a URL"),
        ("export run --output=model.tflite", "got .tflite"),
        ("--config.epochs=99999999", "limit of 2,147,483,647 steps"),
        ("--config.epochs many", "must be an integer"),
    ],
)
def test_run_command_invalid_argument_prints_one_line(
    initialize_mock, capsys, command_line, expected_message
):
    assert dispatch.run_command(command_line.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_message in line
    initialize_mock.assert_not_called()


@pytest.mark.usefixtures("initialize_mock")
@pytest.mark.parametrize(
    "error", [jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 9 GB\nBuffers: ..."), MemoryError()]
)
def test_run_command_out_of_memory_suggests_accumulation(monkeypatch, capsys, error):
    monkeypatch.setattr(train, "train_and_evaluate", mock.Mock(side_effect=error))
    assert dispatch.run_command([]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "config.accumulation" in line


def test_run_command_broken_pipe_exits_silently(monkeypatch, capsys):
    monkeypatch.setattr(train, "run_command", lambda _arguments: print("a line"))
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "w") as pipe, contextlib.redirect_stdout(pipe):
        assert dispatch.run_command([]) == 141
    assert not capsys.readouterr().err


@pytest.mark.usefixtures("initialize_mock")
@pytest.mark.parametrize(
    "command_line",
    [
        "export run --output=run/config",
        "export run --output=link/metrics.jsonl",
        "export run --output=run/checkpoints/24/record/metadata",
        "export run --output=notes",
        "report run --output=run/config.json",
        "report run --output=notes.json",
        "--workdir=run/checkpoints/99",
    ],
)
def test_run_command_output_overlapping_existing_files_changes_nothing(
    finished_run, monkeypatch, command_line
):
    monkeypatch.chdir(finished_run.parent)
    Path("link").symlink_to(finished_run)
    Path("notes.json").write_text("{}")
    expected_contents = read_file_contents(finished_run.parent)
    assert dispatch.run_command(command_line.split()) == 1
    assert read_file_contents(finished_run.parent) == expected_contents


def test_run_command_sweep_directory_is_reported_but_not_evaluated(finished_run, capsys):
    assert dispatch.run_command(["report", str(finished_run.parent)]) == 0
    page = (finished_run.parent / "report.html").read_text("utf-8")
    assert "top-5" not in page.lower()  # The dataset has 3 classes.
    assert dispatch.run_command(["evaluate", str(finished_run.parent)]) == 1
    assert f"such as {finished_run}" in capsys.readouterr().err


def test_run_command_version_flag_prints_version_and_commit(capsys):
    with pytest.raises(SystemExit) as raised:
        dispatch.run_command(["--version"])
    assert raised.value.code == 0
    expected = f"hopejax {versions.VERSION} (commit {versions.get_commit()})\n"
    assert capsys.readouterr().out == expected


@pytest.mark.parametrize("command_name", dispatch._COMMAND_SUMMARIES)
def test_run_command_help_flag_prints_subcommand_usage(command_name, capsys):
    with pytest.raises(SystemExit):
        dispatch.run_command([command_name, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: hopejax {command_name} ")


def log_and_raise_control_characters(_arguments):
    name = "a\x1b[2J\rb"
    logging.getLogger("hopejax").info("Opening %s", name)
    warnings.warn(f"Skipping\n{name[:5]}", stacklevel=1)
    raise RuntimeError(name)


def install_failing_command():
    train.run_command = log_and_raise_control_characters


def test_main_control_characters_in_logs_warnings_and_tracebacks_are_escaped(tmp_path):
    command = CommandProcess([], tmp_path / "run", setup_fn=install_failing_command)
    assert command.wait_for_exit() == 1
    lines = command.output.splitlines()
    assert lines[:2] == [r"Opening a\x1b[2J\rb", r"Warning: Skipping a\x1b[2J"]
    assert lines[-1] == r"RuntimeError: a\x1b[2J\rb"
