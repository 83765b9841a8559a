"""Reads the small files and the variables in which a batch system describes a job to it."""

from __future__ import annotations

import re
from collections.abc import Mapping


def text_of(path: str) -> str:
    """Empty if it can't be read."""
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read(256 * 1024)
    except OSError:
        return ""


def number(text: str) -> int:
    """0 for anything but a whole number."""
    return int(text) if re.fullmatch(r"\s*[0-9]{1,19}\s*", text) else 0


def ad_value(ad: str, name: str) -> str:
    """From one of HTCondor's ads, which have an attribute on each line."""
    match = re.search(rf"^{name}\s*=(.*)$", ad, re.MULTILINE | re.IGNORECASE)
    return match[1].strip().strip('"') if match else ""


def feature(environment: Mapping[str, str], variable: str, key: str) -> int:
    """One of the Machine/Job Features, or 0. `variable` names their folder."""
    return number(text_of(f"{environment[variable]}/{key}")) if environment.get(variable) else 0
