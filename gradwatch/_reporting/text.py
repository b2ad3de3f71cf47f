"""Keeps users' names and messages from being read as anything but text."""


def printable(text: str) -> str:
    """Spells out control characters, which terminals obey, and lone surrogates, which UTF-8 refuses."""
    return text if text.isprintable() else "".join(each if each.isprintable() else escaped(each) for each in text)


def printable_lines(text: str) -> list[str]:
    return [printable(line) for line in text.split("\n")]


def escaped(character: str) -> str:
    return character.encode("unicode_escape").decode()


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
