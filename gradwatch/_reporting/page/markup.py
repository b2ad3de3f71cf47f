"""Builds HTML and SVG in which every string is text, unless it came from here."""

import base64
import html
from collections.abc import Iterable

from gradwatch._reporting.text import printable_lines

_VOID = ("img", "meta")


class Markup(str):
    """Needs no escaping."""


Content = str | None | Iterable["Content"]


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    """In an attribute's name, `_` stands for `-`, and a last one is dropped: `class_`, `text_anchor`."""
    opening = name + "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(f"{value:.1f}" if isinstance(value, float) else str(value))}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{opening}>" if name in _VOID else f"<{opening}>{_joined(content)}</{name}>")


def image(png: bytes, description: str) -> Markup:
    return tag("img", src=f"data:image/png;base64,{base64.b64encode(png).decode()}", alt=description)


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else _escaped(content)
    return "".join(map(_joined, content or ()))


def _escaped(text: str) -> str:
    return html.escape("\n".join(printable_lines(text)))
