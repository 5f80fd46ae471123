"""Builders of a self-contained HTML page, which escape every value that is not `Html`."""

import base64
import html
import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.image import imsave

from hopejax.support.text import escape_control_characters

_MAX_VISIBLE_ROWS = 20
_VOID_ELEMENTS = ("img", "meta")
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Html(str):
    """Marks a string as HTML markup, so that `build_element` inserts it without escaping."""


def _escape_value(value: object) -> str:
    return value if isinstance(value, Html) else html.escape(escape_control_characters(value))


def build_element(tag: str, /, *children: object, **attributes: object) -> Html:
    """Builds an HTML element, escaping the children and attribute values that are not `Html`.

    Args:
        tag: Tag name.
        *children: Contents of the element.
        **attributes: Attribute values. In a name, a trailing underscore is removed, as in
            `class_`, and other underscores become hyphens.

    Returns:
        The markup of the element.
    """
    start_tag = tag
    for key, value in attributes.items():
        attribute_name = key.rstrip("_").replace("_", "-")
        start_tag += f' {attribute_name}="{_escape_value(value)}"'
    if tag in _VOID_ELEMENTS:
        return Html(f"<{start_tag}>")
    content = "".join(_escape_value(child) for child in children)
    return Html(f"<{start_tag}>{content}</{tag}>")


def build_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Html:
    """Builds a horizontally scrollable HTML table from the cells in `header` and `rows`."""
    head = build_element("thead", _build_row("th", header))
    body = build_element("tbody", *(_build_row("td", row) for row in rows))
    return build_element("div", build_element("table", head, body), class_="scroll")


def render_long_table(
    header: Sequence[object], rows: Sequence[Sequence[object]], row_noun: str
) -> Iterator[Html]:
    """Yields a table with `header` and the first 20 `rows`, and a collapsed table of the rest.

    `row_noun` is the plural name of the rows, such as "classes".
    """
    yield build_table(header, rows[:_MAX_VISIBLE_ROWS])
    if len(rows) > _MAX_VISIBLE_ROWS:
        summary = build_element("summary", f"The rest of the {len(rows):,} {row_noun}")
        yield build_element("details", summary, build_table(header, rows[_MAX_VISIBLE_ROWS:]))


def _build_row(cell_tag: str, values: Sequence[object]) -> Html:
    return build_element("tr", *(build_element(cell_tag, value) for value in values))


def build_svg_image(figure: Figure, alt_text: str) -> Html:
    """Builds an `img` element that embeds `figure` as SVG, described by `alt_text`."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return build_element("img", src=_encode_data_url(buffer, "image/svg+xml"), alt=alt_text)


def build_png_image(pixels: np.ndarray, alt_text: str, css_class: str) -> Html:
    """Builds an `img` element that embeds `pixels` (H, W, 3 or 4) as PNG.

    `alt_text` describes the image, and the CSS class `css_class` sets its size.
    """
    buffer = io.BytesIO()
    imsave(buffer, pixels, format="png")
    url = _encode_data_url(buffer, "image/png")
    return build_element("img", src=url, alt=alt_text, class_=css_class)


def _encode_data_url(buffer: io.BytesIO, media_type: str) -> Html:
    return Html(f"data:{media_type};base64,{base64.b64encode(buffer.getvalue()).decode()}")


def build_page(title: str, elements: Iterable[Html]) -> str:
    """Builds an HTML document with the heading `title`, the body `elements` and inline CSS."""
    stylesheet = Path(__file__).with_name("report.css").read_text(encoding="utf-8")
    head = build_element(
        "head",
        build_element("meta", charset="utf-8"),
        build_element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        build_element(
            "meta", http_equiv="Content-Security-Policy", content=_CONTENT_SECURITY_POLICY
        ),
        build_element("title", title),
        build_element("style", Html(stylesheet)),
    )
    body = build_element("body", build_element("h1", title), *elements)
    return f"<!doctype html>\n{build_element('html', head, body, lang='en')}\n"
