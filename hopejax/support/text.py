"""Escapes file and class names for display in a terminal or a report."""

import re

# Control characters, line breaks, bidirectional overrides, and undecodable bytes.
_UNPRINTABLE_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(value: object) -> str:
    """Returns `str(value)` as a single line, with unprintable characters backslash-escaped."""
    return _UNPRINTABLE_PATTERN.sub(lambda match: ascii(match[0])[1:-1], str(value))
