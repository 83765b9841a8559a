"""One command's arguments, with the options that several commands share."""

import argparse
from typing import NoReturn

from dirac_wms.cli.command_table import Command
from dirac_wms.cli.values import job_ids, read_id_file
from dirac_wms.core.errors import BadInput


class CommandLine(argparse.ArgumentParser):
    def __init__(self, command: Command, words: list[str]) -> None:
        super().__init__(
            prog=f"dirac-wms {command.name}",
            description=f"{command.summary}.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            # An abbreviation in someone's script would break when an option is added.
            allow_abbrev=False,
        )
        self._words = words

    def explain(self, details: str = "", *, examples: list[str]) -> None:
        if details:
            self.description = f"{self.description}\n\n{details}"
        self.epilog = "examples:\n" + "\n".join(f"  {example}" for example in examples)

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="print the result as JSON")

    def add_ids(self) -> None:
        self.add_argument(
            "ids", nargs="*", metavar="IDS", help="job ids and ranges such as 10-20, by spaces or commas"
        )
        self.add_argument(
            "-f",
            "--file",
            action="append",
            default=[],
            dest="id_files",
            metavar="FILE",
            help="read ids from FILE, or from standard input if it is -",
        )
        self.add_argument("-g", "--group", default="", metavar="JOBGROUP", help="the jobs of this JobGroup")

    def add_jdl_options(self) -> None:
        self.add_argument(
            "--dialect",
            type=str.lower,
            choices=("dirac", "glite", "alien"),
            help="how to expand the JDL (default: tell from its attributes)",
        )
        self.add_argument(
            "--arg", action="append", default=[], metavar="VALUE", help="fills AliEn's $1, then $2, and so on"
        )

    def add_output_folder(self) -> None:
        self.add_argument(
            "-D", "--dir", default=".", help="write DIR/JOBID/ (default: under the current folder)"
        )

    def add_settings(self) -> None:
        from pathlib import Path

        self.add_argument("--config", type=Path, metavar="FILE", help="a YAML file of settings")
        self.add_argument(
            "--set", action="append", default=[], metavar="KEY=VALUE", help="one setting; it overrules FILE"
        )

    def parse(self) -> argparse.Namespace:
        return self.parse_intermixed_args(self._words)

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}; see `{self.prog} --help`")


def selected_ids(args: argparse.Namespace) -> list[int | str]:
    """The ids and ranges that the options of `add_ids` name. There is at least one, or else a group."""
    ids = [item for word in args.ids for item in job_ids(word)]
    for name in args.id_files:
        ids += read_id_file(name)
    if not ids and not args.group:
        where = f"{args.id_files[0]} has no job ids" if args.id_files else "no job is named"
        raise BadInput(f"{where}: give ids, a range such as 10-20, -f FILE or -g JOBGROUP")
    return list(dict.fromkeys(ids))
