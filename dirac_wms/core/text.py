"""Text for people and from them: values in words, and what a user wrote, read and made safe to show."""

import json


def printable(value: object, keep: str = "") -> str:
    """Writes each control character as its escape, but for those in `keep`."""
    text = "" if value is None else str(value)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def time_left(seconds: int) -> str:
    """Rounded, since it is only the pace so far."""
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 1.5 * size:
            return f"about {round(seconds / size):,} {unit} left"
    return f"about {plural(max(seconds, 1), 'second')} left"


def decode(data: bytes) -> str:
    """A user's file, saved as UTF-8, UTF-16, UTF-32 or Windows-1252.

    Valid UTF-8 is never read as anything else. Statistical detectors misread short text such as "√s".
    """
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")
