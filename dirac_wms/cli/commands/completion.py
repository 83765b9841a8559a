"""Makes a shell's completion script from the commands' own parsers."""

import argparse
import importlib
import re
from contextlib import suppress
from typing import NoReturn

import shtab

from dirac_wms.agents.batch.registry import BUILT_IN
from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.command_table import COMMANDS, Command
from dirac_wms.cli.display.text import print_json
from dirac_wms.cli.exit_codes import OK

# By metavar. Any other argument has its choices, or nothing to offer.
_FILES = ("FILE", "IDFILE", "ID|FILE", "LOCAL", "PATH", "BACKUP")
_FOLDERS = ("DIR", "FOLDER")


def completion(line: CommandLine) -> int:
    line.explain(
        "It completes commands, options, their choices and files. Save the script where\n"
        "your shell looks for it, and again after an upgrade.",
        examples=[
            "dirac-wms completion bash > ~/.local/share/bash-completion/completions/dirac-wms",
            "dirac-wms completion zsh > ~/.zfunc/_dirac-wms",
            "dirac-wms completion fish > ~/.config/fish/completions/dirac-wms.fish",
        ],
    )
    line.add_argument("shell", choices=("bash", "zsh", "fish"), help="the shell to write it for")
    line.add_json()
    args = line.parse()
    script = shtab.complete(whole_parser(), args.shell)
    if args.shell == "zsh":
        script = _mended_for_zsh(script)
    if args.json:
        print_json({"shell": args.shell, "script": script})
    else:
        print(script)
    return OK


def _mended_for_zsh(script: str) -> str:
    """shtab completes only the first of several files, and no option while a free argument is due."""
    script = re.sub(r'(?m)^  "\(\*\)::?', '  "*:', script)
    return re.sub(r'(?m)^(  "\*?:.*:)"$', r'\1()"', script)


class _Declared(Exception):
    pass


class _Recorder(CommandLine):
    """Stops a command once it has declared its arguments."""

    def parse(self) -> NoReturn:
        raise _Declared


def declared_line(command: Command) -> CommandLine:
    line = _Recorder(command, [])
    with suppress(_Declared):
        getattr(importlib.import_module(f"dirac_wms.cli.commands.{command.module}"), command.function)(line)
    for action in line._actions:
        metavar = action.metavar or action.dest.upper()
        if action.dest == "ce" and metavar == "TYPE":
            # The command itself has no choices, since an installed package may add a type.
            action.choices = ("local", *BUILT_IN)
        if action.nargs != 0 and metavar in (*_FILES, *_FOLDERS):
            vars(action)["complete"] = shtab.FILE if metavar in _FILES else shtab.DIRECTORY
    return line


def whole_parser() -> argparse.ArgumentParser:
    """One tree of all the commands, which the command line itself never builds."""
    root = argparse.ArgumentParser(prog="dirac-wms")
    root.add_argument("-V", "--version", action="version", version="", help="show the version")
    branches, parsers = {"": root.add_subparsers()}, {}
    for command in sorted(COMMANDS, key=lambda command: " " in command.name):
        declared = declared_line(command)
        for name in filter(None, (command.name, command.alias)):
            family, _, word = name.rpartition(" ")
            if family not in branches:
                if family not in parsers:
                    members = (c.name.split()[1] for c in COMMANDS if c.name.startswith(f"{family} "))
                    parsers[family] = branches[""].add_parser(family, help=", ".join(members))
                branches[family] = parsers[family].add_subparsers()
            parsers[name] = branches[family].add_parser(
                word, parents=[declared], add_help=False, help=command.summary
            )
    topics = list(branches[""].choices)
    branches[""].add_parser("help", help="Show a command's help").add_argument("command", choices=topics)
    return root
