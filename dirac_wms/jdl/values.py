"""The types of attributes. Each converts what was written, checks it, and raises Invalid if it is wrong."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple
from urllib.parse import unquote

from dirac_wms.core.addresses import jabber_address
from dirac_wms.core.limits import MB, NAME_CHARACTERS, QUANTITY
from dirac_wms.core.spec import NodeGroup
from dirac_wms.jdl.output_metadata import inherited_keys
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.parser import meaning
from dirac_wms.jdl.syntax.source import Invalid, brief, check_text

PATH_CHARACTERS = 4096
_NUMBER = re.compile(
    r"([-+]?(?:[0-9]{1,40}(?:\.[0-9]{0,40})?|\.[0-9]{1,40})(?:[eE][-+]?[0-9]{1,2})?) *([A-Za-z]*)"
)
_CLOCK = re.compile(r"(?:([0-9]{1,5})-)?([0-9]{1,9}):([0-5][0-9]):([0-5][0-9])")
_BYTES = {"b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: 1024**power for power, prefix in enumerate("kmgt", 1) for suffix in ("", "b", "ib")
}
_SECONDS = {
    unit: seconds
    for seconds, units in (
        (Fraction(1, 1000), "ms"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
        (604800, "w week weeks"),
    )
    for unit in units.split()
}
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_CATALOGUE = re.compile(r"LFN?:", re.IGNORECASE)
_REMOTE = re.compile(r"[a-z][a-z0-9+.-]*://|SB:", re.IGNORECASE)
_RESOURCE_TAG = re.compile(r"([0-9]{1,6})(processors|gb)")
_NODE_GROUP = re.compile(r"([1-9][0-9]{0,8})(?::([A-Za-z][A-Za-z0-9._-]{0,63}))?(?::ppn=([1-9][0-9]{0,8}))?")


@dataclass(frozen=True, slots=True)
class ValueType:
    """`convert` takes one string, or with `many` a list of them. Neither is ever empty."""

    summary: str
    convert: Callable[[Any], Any]
    many: bool = False
    numeric: bool = False


def written(node: tree.Node) -> str:
    """The string that a single value stands for."""
    match node:
        case tree.Text(text) | tree.Word(text) | tree.Constant(text) | tree.Name(text):
            return text
        case tree.List() | tree.Record():
            raise Invalid(f"expected a single value, but found {brief(tree.show(node))}")
    raise Invalid(f"expected a plain value, but found the expression {brief(tree.show(node))}")


def flat(node: tree.Node) -> list[tree.Node]:
    """The items of a list and of the lists in it. Anything else is a list of one."""
    if not isinstance(node, tree.List):
        return [node]
    return [leaf for item in node.items for leaf in flat(item)]


def written_number(node: tree.Node) -> str:
    """As `written`, but works out arithmetic such as `4 * 1024`."""
    if isinstance(node, tree.Text) or (isinstance(node, tree.Word) and _NUMBER.fullmatch(node.value)):
        return node.value
    result = _arithmetic(meaning(node))
    return written(node) if result is None else repr(result)


def _arithmetic(node: tree.Node) -> int | float | None:
    if isinstance(node, tree.Constant) and node.text[0].isdigit():
        return int(node.text) if node.text.isdigit() else float(node.text)
    if isinstance(node, tree.Unary) and node.operator in "+-":
        node = tree.Chain((tree.Constant("0"), node.operand), (node.operator,))
    if not isinstance(node, tree.Chain):
        return None
    total = _arithmetic(node.operands[0])
    for operator, operand in zip(node.operators, map(_arithmetic, node.operands[1:]), strict=True):
        if total is None or operand is None or max(abs(total), abs(operand)) > tree.LARGEST_INTEGER:
            return None
        if operator in ("+", "-"):
            total += operand if operator == "+" else -operand
        elif operator == "*":
            total *= operand
        elif operator == "/" and operand:
            whole = isinstance(total, int) and isinstance(operand, int)
            total = int(total / operand) if whole else total / operand
        else:
            return None
    return total


def number(text: str, units: Mapping[str, int | Fraction] | None = None, default: int = 1) -> Fraction:
    """The exact value of `text`, times its unit or else `default`."""
    found = _NUMBER.fullmatch(text.strip())
    if not found or (found[2] and units is None):
        raise Invalid(f"{brief(text)} is not a number")
    if not found[2] or units is None:
        return Fraction(found[1]) * default
    if found[2].lower() not in units:
        examples = "kB, MB, GB or TB" if units is _BYTES else "s, min, hours or days"
        raise Invalid(f"{brief(found[2])} is not a unit here; use {examples}")
    return Fraction(found[1]) * units[found[2].lower()]


def _within(value: Fraction, text: str, least: int, most: int, unit: str = "") -> int:
    if not least <= value <= most:
        raise Invalid(f"{brief(text)} is not between {least} and {most}{unit}")
    return math.ceil(value)


def whole(least: int, most: int = QUANTITY) -> ValueType:
    def convert(text: str) -> int:
        value = number(text)
        if value.denominator != 1:
            raise Invalid(f"{brief(text)} is not a whole number")
        return _within(value, text, least, most)

    return ValueType(
        f"integer from {least}" + (f" to {most}" if most < QUANTITY else ""), convert, numeric=True
    )


def _duration(text: str) -> Fraction:
    if clock := _CLOCK.fullmatch(text.strip()):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return Fraction(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
    return number(text, _SECONDS)


def _seconds_each(text: str) -> Fraction:
    value = _duration(text)
    if not 0 < value <= QUANTITY:
        raise Invalid(f"{brief(text)} must be above 0 and at most {QUANTITY} seconds")
    return value


def _kilobytes_each(text: str) -> Fraction:
    value = number(text, _BYTES, 1024) / 1024
    _within(value, text, 0, QUANTITY, " kB")
    return value


def _fraction(text: str) -> Fraction:
    if not 0 < (value := number(text)) <= 1:
        raise Invalid(f"{brief(text)} must be above 0 and at most 1")
    return value


def boolean(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("true", "yes", "1", "false", "no", "0"):
        raise Invalid(f"{brief(text)} is neither true nor false")
    return word in ("true", "yes", "1")


def name(text: str, most: int = NAME_CHARACTERS) -> str:
    if len(text) > most:
        raise Invalid(f"{brief(text)} is longer than {most} characters")
    if not text.isprintable() and _CONTROL.search(text):
        raise Invalid(f"{brief(text)} holds a line break or another control character")
    return text


def _jabber_address(text: str) -> str:
    try:
        return jabber_address(text)
    except ValueError as error:
        raise Invalid(str(error)) from None


def _path(text: str) -> str:
    return name(text, PATH_CHARACTERS)


def _inside(text: str) -> str:
    if text.startswith("/") or (".." in text and ".." in text.split("/")):
        raise Invalid(f"{brief(text)} is outside the job's folder; use a relative path without '..'")
    return _path(text)


def _stream(text: str) -> str:
    if text.rpartition("/")[2] in ("", "."):
        raise Invalid(f"{brief(text)} is a folder, not a file")
    return _inside(text)


def _names(items: Sequence[str]) -> tuple[str, ...]:
    parts = (part.strip() for item in items for part in item.split(","))
    return tuple(dict.fromkeys(name(part) for part in parts if part))


def _sites(items: Sequence[str]) -> tuple[str, ...]:
    sites = _names(items)
    return () if "ANY" in map(str.upper, sites) else tuple(sorted(sites))


def _banned_sites(items: Sequence[str]) -> tuple[str, ...]:
    if _names(items) and not _sites(items):
        raise Invalid("'ANY' bans every site, so the job could never run")
    return _sites(items)


class Tags(NamedTuple):
    capabilities: tuple[str, ...] = ()
    cores: int = 0
    memory_mb: int = 0
    gpus: int = 0


def _tags(items: Sequence[str]) -> Tags:
    tags = {tag.lower() for tag in _names(items)}
    amounts = {"processors": 0, "gb": 0}
    capabilities = []
    for tag in sorted(tags - {"gpu", "multiprocessor"}):
        if found := _RESOURCE_TAG.fullmatch(tag):
            amounts[found[2]] = max(amounts[found[2]], int(found[1]))
        else:
            capabilities.append(tag)
    cores = amounts["processors"] or (2 if "multiprocessor" in tags else 0)
    return Tags(tuple(capabilities), cores, amounts["gb"] * 1024, int("gpu" in tags))


def _node_groups(items: Sequence[str]) -> tuple[NodeGroup, ...]:
    groups = []
    for text in (part.strip() for item in items for part in item.split("+")):
        match = _NODE_GROUP.fullmatch(text)
        if not match:
            raise Invalid(
                f'expected NODES[:TYPE][:ppn=PROCESSES], such as "2:fat:ppn=4", but found {brief(text)}'
            )
        groups.append(NodeGroup(match[2] or "", int(match[1]), int(match[3] or 1)))
    if len(groups) > 100 or sum(group.nodes * group.processes for group in groups) > QUANTITY:
        raise Invalid(f"a job may have at most 100 groups, and {QUANTITY:,} processes in all")
    return tuple(groups)


def _environment(items: Sequence[str]) -> tuple[tuple[str, str], ...]:
    variables = {}
    for item in items:
        variable, equals, value = item.partition("=")
        if not equals or not _VARIABLE.fullmatch(variable.strip()):
            raise Invalid(f"{brief(item)} is not NAME=value, with a name of letters, digits and '_'")
        variables[variable.strip()] = value
    return tuple(variables.items())


def _encoded_environment(items: Sequence[str]) -> tuple[tuple[str, str], ...]:
    variables = tuple((name, unquote(value, errors="surrogateescape")) for name, value in _environment(items))
    for _, value in variables:
        check_text(value)
    return variables


def _logical_name(text: str) -> str:
    bare = text[text.index(":") + 1 :] if _CATALOGUE.match(text) else text
    bare = bare.removesuffix(",nodownload").strip()
    if not bare or ".." in bare.split("/"):
        raise Invalid(f"{brief(text)} is not a logical file name")
    return _path(bare)


def _logical_names(items: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(_logical_name, items)))


def is_catalogued(entry: str) -> bool:
    return bool(_CATALOGUE.match(entry))


def is_remote(entry: str) -> bool:
    """Whether a sandbox entry names a catalogue file or a URL."""
    return bool(_CATALOGUE.match(entry) or _REMOTE.match(entry)) and not entry.startswith("file://")


class Sandbox(NamedTuple):
    local: tuple[str, ...] = ()
    remote: tuple[str, ...] = ()


def _sandbox(items: Sequence[str]) -> Sandbox:
    local, remote = [], []
    for item in map(_path, items):
        if _CATALOGUE.match(item):
            remote.append("LFN:" + _logical_name(item))
        elif is_remote(item):
            remote.append(item)
        else:
            local.append(item.removeprefix("file://"))
    return Sandbox(tuple(dict.fromkeys(local)), tuple(dict.fromkeys(remote)))


def _output_data(items: Sequence[str]) -> tuple[str, ...]:
    return tuple("LFN:" + _logical_name(item) if _CATALOGUE.match(item) else _inside(item) for item in items)


_JOB_ID = whole(1, tree.LARGEST_INTEGER)

NAME = ValueType("name", name)
NAMES = ValueType("list of names", _names, many=True)
JABBER_ADDRESS = ValueType("Jabber address", _jabber_address)
PATH = ValueType("path", _path)
STREAM = ValueType("path in the job's folder", _stream)
OUTPUTS = ValueType("list of paths in the job's folder", lambda items: tuple(map(_inside, items)), many=True)
OUTPUT_DATA = ValueType("list of paths in the job's folder", _output_data, many=True)
SANDBOX = ValueType("list of paths", _sandbox, many=True)
LOGICAL_NAME = ValueType("logical name", _logical_name)
LOGICAL_NAMES = ValueType("list of logical names", _logical_names, many=True)
CATALOGUE_FILES = ValueType(
    "list of `LF:` names", lambda items: _logical_names(list(filter(_CATALOGUE.match, items))), many=True
)
SITES = ValueType("list of names", _sites, many=True)
BANNED_SITES = ValueType("list of names", _banned_sites, many=True)
TAGS = ValueType("list of names", _tags, many=True)
NODE_GROUPS = ValueType("list of NODES:TYPE:ppn=N", _node_groups, many=True)
ENVIRONMENT = ValueType("list of NAME=value", _environment, many=True)
ENCODED_ENVIRONMENT = ValueType("list of NAME=value", _encoded_environment, many=True)
JOB_IDS = ValueType("list of job ids", lambda items: tuple(map(_JOB_ID.convert, _names(items))), many=True)
BOOLEAN = ValueType("true or false", boolean)
FRACTION = ValueType("number above 0, up to 1", _fraction, numeric=True)
SECONDS = ValueType(
    "seconds", lambda text: _within(_duration(text), text, 0, QUANTITY, " seconds"), numeric=True
)
SECONDS_EACH = ValueType("seconds", _seconds_each, numeric=True)
KILOBYTES_EACH = ValueType("kB", _kilobytes_each, numeric=True)
MEGABYTES = ValueType(
    "MB", lambda text: _within(number(text, _BYTES, MB) / MB, text, 0, QUANTITY, " MB"), numeric=True
)
BYTES = ValueType(
    "bytes", lambda text: _within(number(text, _BYTES), text, 1, tree.LARGEST_INTEGER, " bytes"), numeric=True
)
INHERITED_KEYS = ValueType("true, false, or list of keys", inherited_keys, many=True)
# These six are compiled or kept as trees, and told apart by identity.
COMMAND_LINE = ValueType("command line, or list of words", str)
EXPRESSION = ValueType("expression", str)
QUERY = ValueType("query", str)
METADATA = ValueType("record", str)
STRUCTURE = ValueType("see its section", str)
ANYTHING = ValueType("anything", str)
