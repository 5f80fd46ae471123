"""Parses the collective operations of a compiled program."""

import re

_COLLECTIVE = r"= (.*?) (all-gather|all-to-all|collective-permute|all-reduce)(?:-start)?\("


def parse_collectives(hlo_text):
    """Returns the kind and the shape of each array that `hlo_text` sends between devices."""
    return [
        (kind, [int(size) for size in shape.split(",") if size])
        for result, kind in re.findall(_COLLECTIVE, hlo_text)
        for shape in re.findall(r"\[([\d,]*)\]", result)
    ]
