"""Turns a YAML file's bytes and `KEY=VALUE` overrides into a checked settings object."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import msgspec
import yaml
from msgspec import inspect

from dirac_wms.core.errors import BadInput, TooLarge
from dirac_wms.core.limits import MB
from dirac_wms.core.text import decode

MAX_BYTES = MB
_MAX_DEPTH = 20
_MAX_VALUES = 100_000
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = {"", "~", "null"}

S = TypeVar("S", bound=msgspec.Struct)


def parse_settings(schema: type[S], data: bytes = b"", source: str = "", overrides: Sequence[str] = ()) -> S:
    """`data` is the file named `source`. An override's KEY may be a dotted path, such as `ces.0.slots`.

    The schema decides each value's type, not YAML's guess, so a site called `NO` or `1.10` keeps its name.
    """
    shape = inspect.type_info(schema)
    tree = _read_yaml(_decode(data, source), source) or {}
    if not isinstance(tree, dict):
        raise BadInput(f"{source}: expected lines of `name: value`")
    tree = _Fitter(source).fit(tree, shape, "")
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key.strip():
            raise BadInput(f"--set {override}: expected KEY=VALUE")
        value = _read_yaml(text, f"--set {key}") if text.lstrip().startswith(("[", "{")) else text
        tree = _Fitter("--set").assign(tree, shape, key.strip().split("."), value, "")
    try:
        return msgspec.convert(tree, schema, strict=False)
    except msgspec.ValidationError as error:
        raise BadInput(f"wrong setting: {str(error).replace('`$.', '`')}") from None


def unknown_name(what: str, name: str, known: Iterable[str]) -> str:
    """A message about an unknown name that gives the nearest known one."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0)
    return f"unknown {what} {name[:100]!r}" + (f"; the nearest is {nearest[0]!r}" if nearest else "")


def _decode(data: bytes, source: str) -> str:
    if len(data) > MAX_BYTES:
        raise TooLarge(f"{source}: a settings file may have at most {MAX_BYTES // MB} MB")
    return decode(data).replace("\N{NO-BREAK SPACE}", " ")


def _read_yaml(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f":{mark.line + 1}:{mark.column + 1}" if mark else ""
        raise BadInput(f"{source}{place}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise BadInput(f"{source}: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise BadInput(f"{source}: nested too deeply") from None


class _TextLoader(yaml.BaseLoader):
    """Reads every scalar as text, and refuses a repeated name, which YAML would let win silently."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"{key.value!r} is set twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Fitter:
    """Walks a tree of text beside its schema, correcting the spelling of names and finding unknown ones."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._values = 0

    def fit(self, value: Any, shape: inspect.Type, path: str) -> Any:
        self._values += 1
        if self._values > _MAX_VALUES or path.count(".") > _MAX_DEPTH:
            raise TooLarge(f"{self._source}: too many values, or nested too deeply")
        shape = _required(shape)
        if isinstance(shape, inspect.StructType | inspect.DictType) and isinstance(value, dict):
            fitted = {}
            for key, item in value.items():
                name, inner = self._member(shape, key, path)
                if not (isinstance(item, str) and item in _NULLS and isinstance(shape, inspect.StructType)):
                    fitted[name] = self.fit(item, inner, f"{path}{name}.")
            return fitted
        if isinstance(shape, inspect.ListType | inspect.VarTupleType):
            if isinstance(value, str):
                value = [item.strip() for item in value.split(",") if item.strip()]
            if isinstance(value, list):
                return [self.fit(item, shape.item_type, f"{path}{n}.") for n, item in enumerate(value)]
        return _scalar(value, shape) if isinstance(value, str) else value

    def assign(self, tree: Any, shape: inspect.Type, keys: list[str], value: Any, path: str) -> Any:
        if not keys:
            return self.fit(value, shape, path)
        shape = _required(shape)
        if isinstance(shape, inspect.StructType | inspect.DictType):
            name, inner = self._member(shape, keys[0], path)
            tree = tree if isinstance(tree, dict) else {}
            return {**tree, name: self.assign(tree.get(name), inner, keys[1:], value, f"{path}{name}.")}
        items = list(tree) if isinstance(tree, list) else []
        places = [str(n) for n in range(len(items) + 1)]
        if not isinstance(shape, inspect.ListType | inspect.VarTupleType) or keys[0] not in places:
            raise BadInput(f"{self._source}: {path.rstrip('.')} has no part {keys[0]!r}")
        index = int(keys[0])
        old = items[index] if index < len(items) else None
        items[index : index + 1] = [self.assign(old, shape.item_type, keys[1:], value, f"{path}{index}.")]
        return items

    def _member(
        self, shape: inspect.StructType | inspect.DictType, key: str, path: str
    ) -> tuple[str, inspect.Type]:
        if isinstance(shape, inspect.DictType):
            return key, shape.value_type
        fields = {field.encode_name: field.type for field in shape.fields}
        name = key.lower().replace("-", "_")
        if name not in fields:
            known = (path + field for field in fields)
            raise BadInput(f"{self._source}: {unknown_name('setting', path + key, known)}")
        return name, fields[name]


def _required(shape: inspect.Type) -> inspect.Type:
    """The type without its metadata and its `| None`."""
    if isinstance(shape, inspect.Metadata):
        return _required(shape.type)
    if isinstance(shape, inspect.UnionType):
        others = [member for member in shape.types if not isinstance(member, inspect.NoneType)]
        if len(others) == 1:
            return _required(others[0])
    return shape


def _scalar(text: str, shape: inspect.Type) -> Any:
    if isinstance(shape, inspect.BoolType):
        return _BOOLEANS.get(text.lower(), text)
    if isinstance(shape, inspect.LiteralType):
        return next((value for value in shape.values if str(value).lower() == text.lower()), text)
    if isinstance(shape, inspect.UnionType):
        # Free-form values, such as advertised attributes, are what they look like.
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        try:
            return msgspec.json.decode(text, type=int | float)
        except msgspec.DecodeError:
            return text
    return text
