"""Formatting of a sweep's summary rows as Markdown or CSV."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from typing import Any

from hopejax.runs.config_names import list_varied_fields
from hopejax.support.text import escape_control_characters
from hopejax.sweeps.summary import ConfidenceInterval, SummaryRow

# The output shows these fields even if the sweep does not vary them.
_REPORTED_FIELDS = ("dataset", "network", "width", "epochs", "batch_size", "augment", "validation")
# Each Markdown table has the rows whose `measure` starts with its key.
_CAPTIONS = {
    "error": "Error after the last epoch, in percent, with its 95% t interval.",
    "HOPE": "Differences in error between trials with the same seed, in percentage points. "
    "Below zero, HOPE is better.",
    "speed": "Training throughput. The paper used one TITAN X for CIFAR and four for ImageNet.",
}
# An underscore inside a word is not markup. The dot after "www" would create a link.
_MARKDOWN_MARKUP = re.compile(r"[\\`*\[\]<>|&~$@]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.")
_SPREADSHEET_FORMULA = re.compile(r"\s*[=+@-]")


def find_varied_fields(rows: Sequence[SummaryRow]) -> list[str]:
    """Returns "variant", followed by the other config fields whose values differ among `rows`."""
    return list(dict.fromkeys(["variant", *list_varied_fields(row.settings for row in rows)]))


def format_interval(interval: ConfidenceInterval, format_spec: str = ".2f") -> str:
    """Formats `interval` as "MEAN ± MARGIN", or as "MEAN" if its margin is None.

    Args:
        interval: A confidence interval whose mean is not None.
        format_spec: Format specification of both numbers.
    """
    mean = format(interval.mean, format_spec)
    if interval.margin is None:
        return mean
    return f"{mean} ± {interval.margin:{format_spec.lstrip('+')}}"


def _format_status(row: SummaryRow) -> str:
    if row.interval.seed_count:
        return f"{row.diverged_count} more diverged" if row.diverged_count else "finished"
    return "diverged" if row.diverged_count else "not run"


def _format_recipe_comparison(row: SummaryRow) -> str:
    if row.recipe_differences:
        differences = ", ".join(row.recipe_differences)
        return f"not the paper's recipe, so not a reproduction: {differences}"
    return "not in the paper" if row.paper_value is None else "the paper's"


def _escape_csv_value(value: Any) -> Any:
    """Escapes control characters in a string `value`, and prevents CSV formula injection.

    A string that starts with "=", "+", "@" or "-" is prefixed with an apostrophe. Values of other
    types are returned unchanged.
    """
    if not isinstance(value, str):
        return value
    escaped = escape_control_characters(value)
    return f"'{escaped}" if _SPREADSHEET_FORMULA.match(escaped) else escaped


def _build_csv_record(row: SummaryRow, fields: Sequence[str]) -> dict[str, Any]:
    mean, margin, seed_count = row.interval
    record: dict[str, Any] = {
        "measure": row.measure,
        **{name: row.settings.get(name) for name in fields},
        "metric": row.metric,
        "mean": None if mean is None else round(mean, 4),
        "low_95": None,
        "high_95": None,
        "seeds": seed_count,
        "diverged": row.diverged_count,
        "status": _format_status(row),
        "paper": row.paper_value,
        "paper_data": row.paper_dataset,
        "recipe": _format_recipe_comparison(row),
        "hardware": row.hardware,
    }
    if mean is not None and margin is not None:
        record["low_95"] = round(mean - margin, 4)
        record["high_95"] = round(mean + margin, 4)
    return {column: _escape_csv_value(value) for column, value in record.items()}


def format_csv(rows: Sequence[SummaryRow]) -> str:
    """Formats `rows` as one CSV table with a header."""
    fields = [*find_varied_fields(rows), *_REPORTED_FIELDS]
    records = [_build_csv_record(row, fields) for row in rows]
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(records[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return buffer.getvalue()


def _escape_markdown(value: Any) -> str:
    """Converts `value` to a single-line string with its Markdown markup characters escaped."""
    single_line = " ".join(str(value).split())
    return _MARKDOWN_MARKUP.sub(r"\\\g<0>", escape_control_characters(single_line))


def _build_markdown_record(
    row: SummaryRow, fields: Sequence[str], footnotes: Sequence[str]
) -> dict[str, Any]:
    record = {name: row.settings.get(name, "") for name in fields}
    format_spec = ".1f" if row.measure == "speed" else ".2f"
    if row.measure.startswith("HOPE"):
        record["difference"] = row.measure
        format_spec = f"+{format_spec}"
    record["metric"] = row.metric

    if row.interval.mean is None:
        record["mean"] = _format_status(row)
    else:
        record["mean"] = format_interval(row.interval, format_spec)
    record["seeds"] = str(row.interval.seed_count)
    if row.diverged_count:
        record["seeds"] += f" ({row.diverged_count} diverged)"

    record["paper"] = ""
    if row.paper_value is not None:
        record["paper"] = f"{row.paper_value:{format_spec}} ({row.paper_dataset})"
    record["recipe"] = _format_recipe_comparison(row)
    if row.recipe_differences:
        record["recipe"] = f"differs ({footnotes.index(record['recipe']) + 1})"
    if row.measure == "speed":
        record["hardware"] = row.hardware
    return record


def format_markdown_table(records: Sequence[dict[str, Any]]) -> str:
    """Formats `records`, a sequence of dicts with the same keys, as a Markdown table."""
    columns = list(records[0])
    table = [columns, ["---"] * len(columns)]
    table += [list(record.values()) for record in records]
    return "\n".join(f"| {' | '.join(map(_escape_markdown, values))} |" for values in table)


def format_markdown(rows: Sequence[SummaryRow]) -> str:
    """Formats `rows` as Markdown tables of errors, paired differences and throughputs.

    Footnotes list the settings in which a row differs from the paper's training recipe.
    """
    varied_fields = find_varied_fields(rows)
    constant_settings = [
        f"{name}={rows[0].settings[name]}"
        for name in _REPORTED_FIELDS
        if name not in varied_fields and all(name in row.settings for row in rows)
    ]
    footnotes = list(
        dict.fromkeys(_format_recipe_comparison(row) for row in rows if row.recipe_differences)
    )

    paragraphs = []
    if constant_settings:
        paragraphs.append(_escape_markdown(f"In every row: {', '.join(constant_settings)}."))
    if footnotes:
        paragraphs.append('**Rows marked "differs" are not reproductions of the paper.**')
    for prefix, caption in _CAPTIONS.items():
        records = [
            _build_markdown_record(row, varied_fields, footnotes)
            for row in rows
            if row.measure.startswith(prefix)
        ]
        if records:
            paragraphs += [caption, format_markdown_table(records)]
    if footnotes:
        lines = [f"{number}. {_escape_markdown(note)}" for number, note in enumerate(footnotes, 1)]
        paragraphs.append("\n".join(lines))
    return "\n\n".join(paragraphs) + "\n"


FORMATTERS: dict[str, Callable[[Sequence[SummaryRow]], str]] = {
    "markdown": format_markdown,
    "csv": format_csv,
}
