"""Values in words. What a user or a job wrote is made safe to show."""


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
