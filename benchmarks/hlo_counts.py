"""Counts the kernels, memory traffic and collectives in the text of a compiled GPU program.

A kernel is charged once for each operand and result, in full: caches and slices are ignored.
"""

import math
import re
from typing import NamedTuple

_INSTRUCTION = re.compile(
    r"^ +(?:ROOT )?(?P<name>%\S+) = (?P<type>.*?) (?P<op>[a-z][\w-]*)\((?P<operands>.*?)\)"
    r"(?P<attributes>,.*)?$",
    re.MULTILINE,
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_COLLECTIVE = re.compile("all.reduce|all.gather|reduce.scatter|all.to.all|collective.permute")
_NO_OPS = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "partition-id")


class Launch(NamedTuple):
    kind: str
    read_bytes: int
    written_bytes: int
    is_collective: bool
    origin: str  # its result's type, and the JAX operation that it came from


def _parse_array_bytes(type_text: str) -> list[int]:
    return [
        int(bits or 8) // 8 * math.prod(int(size) for size in shape.split(",") if size)
        for bits, shape in _ARRAY.findall(type_text)
    ]


def _get_attribute(name: str, attributes: str) -> str:
    return next(iter(re.findall(f'{name}="(.*?)"', attributes)), "")


def list_launches(program: str, computation: str = "ENTRY") -> list[Launch]:
    """Lists the launches of `computation` in order, with a loop's body once per iteration.

    Data-dependent work, such as the extra iterations of `stiefel`, is omitted.
    """
    launches = []
    result_bytes = {}
    start = program.index(f"\n{computation} ")
    for instruction in _INSTRUCTION.finditer(program, start, program.index("\n}", start)):
        name, type_text, op, operands, attributes = instruction.groups("")
        arrays, kind = _parse_array_bytes(type_text), op
        if op == "fusion":
            kind = name[1:].rstrip("._0123456789")
        elif op == "custom-call":  # the last of several results is a library's workspace
            arrays, kind = arrays[:-1] or arrays, _get_attribute("custom_call_target", attributes)
        elif op.endswith("-start"):
            arrays = arrays[len(arrays) // 2 :]  # these list their operands first
        result_bytes[name] = sum(arrays)
        if op == "while":
            (trip_count,) = re.findall(r'"known_trip_count":\{"n":"(\d+)"', attributes) or [0]
            launches += list_launches(program, re.findall(r"body=(%[\w.-]+)", attributes)[0]) * int(
                trip_count
            )
        if op in (*_NO_OPS, "while", "conditional") or op.endswith("-done"):
            continue
        collective = _COLLECTIVE.search(name if op == "async-start" else op)
        read_bytes = sum(result_bytes[operand] for operand in re.findall(r"%[\w.-]+", operands))
        origin = f"{type_text[:70]} {_get_attribute('op_name', attributes)[-60:]}"
        kind = collective[0] if collective else kind
        launches.append(Launch(kind, read_bytes, sum(arrays), bool(collective), origin))
    return launches
