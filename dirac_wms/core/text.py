"""Makes what a user or a job wrote safe to show."""


def printable(value: object, keep: str = "") -> str:
    """Writes each control character as its escape, but for those in `keep`."""
    text = "" if value is None else str(value)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)
