"""Builds HTML and SVG in which every string is text, unless it came from here."""

import base64
import html
from collections.abc import Iterable
from importlib.resources import files

from gradwatch._reporting.text import printable_lines

_VOID = ("img", "meta")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


class Markup(str):
    """Needs no escaping."""


Content = str | None | Iterable["Content"]


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    """In an attribute's name, `_` stands for `-`, and a last one is dropped: `class_`, `text_anchor`.

    An attribute whose value is None is left out.
    """
    opening = name + "".join(_attribute(key, value) for key, value in attributes.items() if value is not None)
    return Markup(f"<{opening}>" if name in _VOID else f"<{opening}>{_joined(content)}</{name}>")


def _attribute(key: str, value: object) -> str:
    name = key.rstrip("_").replace("_", "-")
    text = f"{value:.1f}" if isinstance(value, float) else str(value)
    return f' {name}="{_escaped(text)}"'


def document(headline: str, body: Markup, more_style: str = "") -> str:
    """A whole page, which may run no script and load nothing."""
    style = files("gradwatch._reporting.page").joinpath("style.css").read_text("utf-8")
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"gradwatch: {headline}"),
        tag("style", Markup(style + more_style)),
    ]
    return f"<!doctype html>\n{tag('html', tag('head', head), body, lang='en')}\n"


def section(heading: str, content: Content, preface: str | None = None, class_: str | None = None) -> Markup | None:
    """None if it would be empty."""
    if not content:
        return None
    return tag("section", tag("h2", heading), preface and tag("p", preface, class_="note"), content, class_=class_)


def image(png: bytes, description: str) -> Markup:
    return tag("img", src=f"data:image/png;base64,{base64.b64encode(png).decode()}", alt=description)


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else _escaped(content)
    return "".join(map(_joined, content or ()))


def _escaped(text: str) -> str:
    return html.escape("\n".join(printable_lines(text)))
