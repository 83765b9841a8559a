"""Fills each `<!-- scripts/reference: WHAT -->` block in docs/reference with a table made from the code."""

import argparse
import re
from collections.abc import Iterable, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints, is_typeddict

import msgspec

from dirac_wms.api import operations
from dirac_wms.api.operations.table import Operation
from dirac_wms.cli.command_table import SECTIONS, Command
from dirac_wms.cli.commands.completion import declared_line
from dirac_wms.services.jobdb.records import Page

FOLDER = Path(__file__).parents[1] / "docs/reference"
_BLOCK = re.compile(r"(<!-- scripts/reference: (\w+) ?([^>]*) -->\n).*?(?=<!-- end -->)", re.DOTALL)
_PLAIN = {bool: "boolean", int: "integer", str: "string", bytes: "bytes", type(None): "null", dict: "object"}


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in (headings, *rows))
    return f"| {head} |\n{'|---' * len(headings)}|\n" + "".join(f"| {row} |\n" for row in body)


def operation_table(modules: str) -> str:
    """`modules` are names in dirac_wms/api/operations."""
    listed = (op for name in modules.split() for op in getattr(operations, name).table.operations.values())
    return table(("Operation", "Roles", "Effect", "Does", "Returns"), map(_operation_row, listed))


def _operation_row(operation: Operation) -> Sequence[str]:
    arguments = ", ".join(
        field.encode_name + ("" if field.required else f"={msgspec.json.encode(field.default).decode()}")
        for field in msgspec.structs.fields(operation.arguments)
    )
    return (
        f"`{operation.name}({arguments})`",
        ", ".join(role for role in ("user", "agent") if role in operation.roles) or "operator",
        operation.effect.name.lower(),
        " ".join(operation.summary.split()),
        _type_name(operation.result),
    )


def _type_name(kind: Any) -> str:
    origin = get_origin(kind) or kind
    if origin in (list, Page):
        return f"{origin.__name__.lower()} of {_type_name(get_args(kind)[0])}"
    return _PLAIN.get(origin) or origin.__name__


def record_table(_: str) -> str:
    """The records that operations return. One that only stands inside another is shown there."""
    named = {record for op in operations.OPERATIONS.operations.values() for record in _records(op.result)}

    def field(name: str, kind: Any) -> str:
        for inner in _records(kind):
            return f"{name} ({inner.__name__ if inner in named else ', '.join(get_type_hints(inner))})"
        return name

    rows = ((r.__name__, ", ".join(field(*hint) for hint in get_type_hints(r).items())) for r in named)
    return table(("Record", "Fields"), sorted(rows))


def _records(kind: Any) -> list[type]:
    if get_args(kind):
        return [record for argument in get_args(kind) for record in _records(argument)]
    is_record = is_typeddict(kind) or is_dataclass(kind) or hasattr(kind, "__struct_fields__")
    return [kind] if is_record else []


def command_table(section: str) -> str:
    return table(("Command", "Does"), map(_command_row, SECTIONS[section]))


def _command_row(command: Command) -> Sequence[str]:
    """It leaves out the options that the page explains once."""
    actions = declared_line(command)._actions
    shared = {"help", "json", *(("id_files", "group") if any(a.dest == "ids" for a in actions) else ())}
    shown = sorted((a for a in actions if a.dest not in shared), key=_usage_order)
    alias = f" Also `{command.alias}`." if command.alias else ""
    return f"`{' '.join([command.name, *map(_usage, shown)])}`", f"{command.summary}.{alias}"


def _usage_order(action: argparse.Action) -> tuple[bool, bool]:
    return bool(action.option_strings), bool(action.option_strings) and not action.required


def _usage(action: argparse.Action) -> str:
    choices = "|".join(action.choices) if action.choices else ""
    value = str(action.metavar or choices or action.dest.upper())
    if action.dest != "ids":
        value = {0: "", "?": f"[{value}]", "*": f"[{value}...]", "+": f"{value}..."}.get(action.nargs, value)
    if not action.option_strings:
        return value
    option = f"{'|'.join(action.option_strings)} {value}".strip()
    repeats = "..." if isinstance(action, argparse._AppendAction) else ""
    return (option if action.required else f"[{option}]") + repeats


def filled(page: str) -> str:
    makers = {"operations": operation_table, "records": record_table, "commands": command_table}
    return _BLOCK.sub(lambda block: f"{block[1]}\n{makers[block[2]](block[3])}\n", page)


if __name__ == "__main__":
    for path in FOLDER.glob("*.md"):
        path.write_text(filled(path.read_text()))
