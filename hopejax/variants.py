"""Defines the paper's variants, and parses projection layouts and layer ranks."""

import re
from typing import NamedTuple

from hopejax.choices import RESNET_BLOCKS, TRANSFORMER, VGG_DEPTHS
from hopejax.errors import HopejaxError

INPUT_BLOCK = 0  # The block index of the input projection, which precedes block 1.
MAX_FEATURES = 8192
_SEPARATOR = r"\s*[+,]\s*|\s+"

# Maps the index of each block that has projections to their explicit sizes, if any.
Layout = dict[int, tuple[int, ...]]

# The indices of the blocks that have projections. `lin` and `hope` have none, because they are
# used with a custom layout or a custom network.
VARIANTS: dict[str, tuple[int, ...]] = {
    "baseline": (),
    "lin_input": (INPUT_BLOCK,),
    "hope_input": (INPUT_BLOCK,),
    "single_lin_block": (INPUT_BLOCK, 1),
    "single_hope_block": (INPUT_BLOCK, 1),
    "multi_lin_blocks": (INPUT_BLOCK, 1, 2, 3, 4, 5),
    "multi_hope_blocks": (INPUT_BLOCK, 1, 2, 3, 4, 5),
    "lin": (),
    "hope": (),
}


class _LayoutLimits(NamedTuple):
    block_count: int  # Number of blocks that can have projections.
    max_size_count: int  # Maximum number of explicit sizes per block.


_LAYOUT_LIMITS = {
    **dict.fromkeys(["cifar", *VGG_DEPTHS], _LayoutLimits(block_count=5, max_size_count=2)),
    **dict.fromkeys(["resnet", *RESNET_BLOCKS], _LayoutLimits(block_count=3, max_size_count=0)),
    TRANSFORMER: _LayoutLimits(block_count=0, max_size_count=0),
    "mlp": _LayoutLimits(block_count=2, max_size_count=1),
    "mlp1": _LayoutLimits(block_count=0, max_size_count=0),
    "mlp2": _LayoutLimits(block_count=1, max_size_count=1),
    "linear": _LayoutLimits(block_count=0, max_size_count=0),
}


def is_hope(variant: str) -> bool:
    """Returns whether `variant` constrains its projections to be orthogonal."""
    return "hope" in variant


def get_lin_variant(variant: str) -> str:
    """Returns the variant that has the layers of `variant` but no orthogonality constraint."""
    return variant.replace("hope", "lin")


def parse_layout(network: str, variant: str, projections: str = "") -> Layout:
    """Returns the positions and output sizes of a built-in network's projection layers.

    Args:
        network: Name of the network.
        variant: A key of `VARIANTS`. "baseline" never has projections.
        projections: BLOCK:SIZE entries such as "input:20+2:96", which override the variant's
            projections unless the string is empty.

    Returns:
        The explicit projection sizes by block index. An empty tuple selects the default sizes.

    Raises:
        HopejaxError: If `projections` is malformed, or is invalid for `network`.
    """
    if variant == "baseline" or not projections.strip():
        return dict.fromkeys(VARIANTS[variant], ())
    layout: Layout = {}
    for entry in split_entries(projections):
        block_index, sizes = _parse_layout_entry(entry, network)
        if block_index in layout:
            raise _create_entry_error(
                entry, "each block may appear once, but this one is listed twice"
            )
        layout[block_index] = sizes
    return layout


def format_layout(layout: Layout) -> str:
    """Formats `layout` as BLOCK:SIZE entries sorted by block index, such as "input:20+2:96"."""
    entries = []
    for block_index, sizes in sorted(layout.items()):
        position = "input" if block_index == INPUT_BLOCK else str(block_index)
        entries.append(position + "".join(f":{size}" for size in sizes))
    return "+".join(entries)


def parse_ranks(text: str) -> dict[int, int]:
    """Parses `text`, such as "2:32+3:40", into the ranks of factorized layers, by layer number."""
    ranks: dict[int, int] = {}
    for entry in split_entries(text):
        match = re.fullmatch(r"([1-9][0-9]{0,2}):([1-9][0-9]{0,8})", entry)
        if not match or int(match[1]) in ranks or int(match[2]) > MAX_FEATURES:
            raise HopejaxError(
                "ranks must be LAYER:RANK pairs with distinct layers in [1, 999] and ranks in [1, "
                f"{MAX_FEATURES}], such as 2:32+3:40, got {entry!r} in {text!r}."
            )
        ranks[int(match[1])] = int(match[2])
    return ranks


def format_ranks(ranks: dict[int, int]) -> str:
    """Formats `ranks` as LAYER:RANK pairs sorted by layer number, such as "2:32+3:40"."""
    return "+".join(f"{layer_number}:{rank}" for layer_number, rank in sorted(ranks.items()))


def split_entries(text: str) -> list[str]:
    """Splits `text` at each "+", comma or run of whitespace."""
    text = text.strip()
    return re.split(_SEPARATOR, text) if text else []


def _parse_layout_entry(entry: str, network: str) -> tuple[int, tuple[int, ...]]:
    """Parses `entry`, such as "2:96", into a block index and a tuple of projection sizes.

    Raises:
        HopejaxError: If `entry` is malformed, or exceeds the limits of the built-in `network`.
    """
    if not re.fullmatch(r"(input|[1-9][0-9]?)(:[0-9]{1,9})*", entry):
        raise HopejaxError(
            "projections must list `input` or block numbers in [1, 99], each with optional "
            f"integer sizes of at most 9 digits, such as input:20+2:96, got {entry!r}."
        )
    position, *size_strings = entry.split(":")
    sizes = tuple(map(int, size_strings))
    block_count, max_size_count = _LAYOUT_LIMITS[network]
    if position == "input":
        block_index = INPUT_BLOCK
        max_size_count = 1
    else:
        block_index = int(position)

    if block_index > block_count:
        valid_positions = f"in blocks 1 to {block_count}" if block_count else "only at its input"
        raise _create_entry_error(entry, f"{network} can have projections {valid_positions}")
    if len(sizes) > max_size_count:
        raise _create_entry_error(
            entry, f"the number of sizes must be <= {max_size_count}, got {len(sizes)}"
        )
    if not all(1 <= size <= MAX_FEATURES for size in sizes):
        raise _create_entry_error(entry, f"sizes must be in [1, {MAX_FEATURES}]")
    return block_index, sizes


def _create_entry_error(entry: str, reason: str) -> HopejaxError:
    return HopejaxError(f"Invalid entry {entry!r} in projections: {reason}.")
