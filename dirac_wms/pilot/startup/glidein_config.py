"""The two files through which scripts speak, in glideinWMS's formats, and the functions that write them."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from dirac_wms.wire.messages import Attribute
from dirac_wms.wire.startup import ISOLATION, LIFETIMES, NAME_PATTERN, POLICIES

_FILE_BYTES = 512 * 1024
_NAME = re.compile(NAME_PATTERN)
_LARGEST_INTEGER = 2**63 - 1
# A script that gives one of these a value needn't declare it.
_DECLARED = {
    **dict.fromkeys(POLICIES, "C"),
    **dict.fromkeys((*LIFETIMES, "GLIDEIN_MaxMemMBs"), "I"),
    **dict.fromkeys(("GLIDEIN_SEs", ISOLATION), "S"),
}
_FUNCTIONS = """\
_wms_drop() {{
    case $2 in ''|*[!A-Za-z0-9_]*) echo "'$2' can't name an attribute" >&2; exit 1 ;; esac
    grep -aivE "^$2([[:space:]]|$)" "$1" >"$1.new" || [ $? = 1 ] || exit 1
    mv -f "$1.new" "$1" || exit 1
}}
_wms_put() {{
    _wms_drop "$1" "$2"
    (file=$1; shift; IFS=' '; printf %s "$*" | tr '\\r\\n' '  ' >>"$file" && echo >>"$file") || exit 1
}}
add_config_line() {{ _wms_put {config} "$@"; }}
add_condor_vars_line() {{ _wms_put {variables} "$@"; }}
del_config_line() {{ _wms_drop {config} "$1"; _wms_drop {variables} "$1"; }}
gconfig_add() {{ add_config_line "$@"; }}
gconfig_get() {{ grep -ai "^$1 " {config} | tail -n 1 | cut -d ' ' -f 2-; }}
add_config_line_safe() {{ grep -aqi "^$1 " {config} || add_config_line "$@"; }}
error_gen() {{ if [ "$1" = -error ]; then printf '%s: %s' "$3" "$4" | tr '\\n' ' '; echo; fi >&2; }}
"""


class Invalid(Exception):
    """Why this node fails its validation."""


class Results(NamedTuple):
    attributes: dict[str, Attribute]
    expressions: dict[str, str]
    environment: dict[str, str]


class _Variable(NamedTuple):
    name: str
    type: str
    default: str
    advertised_name: str
    required: str
    advertise: str
    export: str


class GlideinConfig:
    """Names ignore case, as in a ClassAd, and the last line with a name stands."""

    def __init__(self, folder: str) -> None:
        self.path = f"{folder}/glidein_config"
        self.commands = f"{folder}/bin"  # the functions again, for a script that doesn't source them
        self._variables = f"{folder}/condor_vars.lst"
        source = f"{folder}/add_config_line.source"
        _write(
            source, _FUNCTIONS.format(config=shlex.quote(self.path), variables=shlex.quote(self._variables))
        )
        os.mkdir(self.commands)
        for name in re.findall(r"^([a-z]\w+)\(\)", _FUNCTIONS, re.MULTILINE):
            _write(f"{self.commands}/{name}", f'#!/bin/sh\n. {shlex.quote(source)}\n{name} "$@"\n')
            os.chmod(f"{self.commands}/{name}", 0o755)
        _write(self.path, "")
        _write(self._variables, "".join(f"{name} {kind} - + N Y -\n" for name, kind in _DECLARED.items()))
        self.note(
            {
                "ADD_CONFIG_LINE_SOURCE": source,
                "CONDOR_VARS_FILE": self._variables,
                "ERROR_GEN_PATH": f"{self.commands}/error_gen",
            }
        )

    def note(self, values: Mapping[str, Attribute]) -> None:
        """For scripts to read. They aren't advertised unless one declares them."""
        texts = {name: _text(value) for name, value in values.items()}
        _replace(self.path, {name: text for name, text in texts.items() if text.isprintable()})

    def advertise(self, attributes: Mapping[str, Attribute], expressions: Mapping[str, str]) -> None:
        attributes = {name: value for name, value in attributes.items() if _NAME.fullmatch(name)}
        self.note({**attributes, **expressions})
        kinds = {name: "S" if isinstance(value, str) else "C" for name, value in attributes.items()}
        kinds.update(dict.fromkeys(expressions, "C"))
        _replace(self._variables, {name: f"{kind} - + N Y -" for name, kind in kinds.items()})

    def results(self, final: bool) -> Results:
        """Raises Invalid. Until it is `final`, a later script may still give a required value."""
        values = {key: value for key, (_, value) in _lines(self.path).items()}
        found = Results({}, {}, {})
        for key, (name, rest) in _lines(self._variables).items():
            variable = _variable(name, rest)
            text = values.get(key) or ("" if variable.default == "-" else variable.default)
            if not text:
                if final and variable.required == "Y":
                    raise Invalid(f"{name} is required, and has no value")
                continue
            shown = name if variable.advertised_name == "+" else variable.advertised_name
            value = _value(variable, text)
            if variable.advertise == "Y" and value is None:
                found.expressions[shown] = text
            elif variable.advertise == "Y" and value is not None:
                found.attributes[shown] = value
            if variable.export != "-":
                found.environment[{"+": name, "@": shown}.get(variable.export, variable.export)] = text
        return found


def _variable(name: str, rest: str) -> _Variable:
    words = rest.split()
    if len(words) >= 6:
        # A default may hold blanks, since the other columns can be counted from the ends.
        kind = {"INT": "I", "STRING": "S", "EXPR": "C"}.get(words[0].upper(), words[0].upper())
        shown, required, advertise, export = words[-4:]
        found = _Variable(
            name, kind, " ".join(words[1:-4]), shown, required.upper(), advertise.upper(), export
        )
        if (
            kind in ("I", "S", "C")
            and {found.required, found.advertise} <= {"Y", "N"}
            and (shown == "+" or _NAME.fullmatch(shown))
            and (export in ("-", "+", "@") or _NAME.fullmatch(export))
        ):
            return found
    raise Invalid(
        f"the vars line {f'{name} {rest}'[:100]!r} is not NAME I|S|C DEFAULT +|NAME Y|N Y|N -|+|@|NAME"
    )


def _value(variable: _Variable, text: str) -> Attribute | None:
    """None for an expression that is no plain literal."""
    if variable.name.lower() in map(str.lower, POLICIES):
        return None
    if variable.type == "S":
        return text
    if re.fullmatch(r"[-+]?[0-9]{1,19}", text) and abs(int(text)) <= _LARGEST_INTEGER:
        return int(text)
    if variable.type == "I":
        raise Invalid(f"{variable.name} has the type I, and {text[:100]!r} is not an integer")
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(f"[{text[1:-1]}]" if text[0] + text[-1] == "{}" else text)
        if isinstance(value, str) or (isinstance(value, float) and math.isfinite(value)):
            return value
        if text[0] == "{" and all(isinstance(item, str) for item in value):
            return list(value)
    return None


def _text(value: Attribute) -> str:
    if isinstance(value, list):
        return f"{{{json.dumps(value)[1:-1]}}}"
    return value if isinstance(value, str) else json.dumps(value)


def _lines(path: str) -> dict[str, tuple[str, str]]:
    """By the name in lower case: the name, and the rest of its line."""
    what = os.path.basename(path)
    if not os.path.isfile(path):
        raise Invalid(f"{what} is gone")
    with open(path, "rb") as file:
        data = file.read(_FILE_BYTES + 1)
    if len(data) > _FILE_BYTES:
        raise Invalid(f"{what} has grown beyond {_FILE_BYTES // 1024} kB")
    found = {}
    for line in map(str.strip, data.decode(errors="replace").split("\n")):
        if line and not line.startswith("#"):
            name, *rest = line.split(None, 1)
            if not _NAME.fullmatch(name) or "\0" in line:
                raise Invalid(f"{what} has a line that is not a name and its value: {line[:60]!r}")
            found[name.lower()] = (name, "".join(rest))
    return found


def _replace(path: str, rests: Mapping[str, str]) -> None:
    """Scripts look a name up with grep, so it must have only one line."""
    lines = {**_lines(path), **{name.lower(): (name, rest) for name, rest in rests.items()}}
    _write(path, "".join(f"{name} {rest}\n" for name, rest in lines.values()))


def _write(path: str, text: str) -> None:
    with open(path, "w", encoding="utf-8", errors="surrogateescape") as file:
        file.write(text)
