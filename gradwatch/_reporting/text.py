"""Keeps users' names and messages from being read as anything but text, and short enough for their place."""


def printable(text: str) -> str:
    """Spells out control characters, which terminals obey, and lone surrogates, which UTF-8 refuses."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def printable_lines(text: str) -> list[str]:
    return [printable(line) for line in text.split("\n")]


def shortened(name: str, most: int) -> str:
    """The end of a name says most."""
    return name if len(name) <= most else f"{name[: most // 4]}…{name[-(most - most // 4 - 1) :]}"


def row_label(layer: str, others: int) -> str:
    return shortened(printable(layer), 40) + (f" +{others}" if others else "")
