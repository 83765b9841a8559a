"""The file catalogue and its storage elements."""

import argparse
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.tables import show_table
from dirac_wms.cli.display.text import plural, print_json, printable
from dirac_wms.cli.exit_codes import OK
from dirac_wms.cli.values import duration_seconds, sha256
from dirac_wms.client import DataRecord
from dirac_wms.client.transfer.catalogue import USABLE
from dirac_wms.core.errors import BadInput, Conflict
from dirac_wms.core.metadata import Metadata, checked, read_value, show_value

_NAMES = "logical names, folders, or patterns with * ? [...] and **, in quotes"


def data_put(line: CommandLine) -> int:
    line.explain(
        "With a / at its end, LFN is a folder, and each LOCAL goes there under its own name.\n"
        "The files appear together, or not at all.\n"
        "Storing the same content again is no error, so the command can be repeated.",
        examples=[
            "dirac-wms data put run7.root /atlas/raw/run7.root",
            "dirac-wms data put run8.root calibration /atlas/raw/ --se north-disk",
            "dirac-wms data put run9.root /atlas/raw/ --meta Run=9 --meta Quality=OK",
        ],
    )
    line.add_argument("paths", nargs="+", metavar="LOCAL", help="files and folders")
    line.add_argument("name", metavar="LFN", help="a logical name, or a FOLDER/")
    line.add_argument("--se", default="", help="the storage element (default: the server's own store)")
    line.add_argument("--overwrite", action="store_true", help="replace a file that has other content")
    _add_pairs(line, "--meta", "metadata for each file")
    line.add_json()
    args = line.parse()
    with connect() as client, _suggesting_overwrite():
        files = client.put_data(
            args.paths, args.name, element=args.se, overwrite=args.overwrite, metadata=_metadata(args.meta)
        )
    return _show(
        files, args.json, (f"Stored {file['Name']} ({plural(file['Size'], 'byte')})" for file in files)
    )


def data_get(line: CommandLine) -> int:
    line.explain(
        "Each file's checksum is verified, and a bad replica is passed over. A file appears\n"
        "whole or not at all, and one that is there with the same content isn't fetched.",
        examples=["dirac-wms data get /atlas/raw/run7.root", "dirac-wms data get '/atlas/raw/*.root' -D raw"],
    )
    line.add_argument("names", nargs="+", metavar="LFN", help=_NAMES)
    line.add_argument("-D", "--dir", default=".", help="where to write (default: the current folder)")
    line.add_argument("--overwrite", action="store_true", help="replace a local file that has other content")
    line.add_argument(
        "--outdated", action="store_true", help="also old results that a job has yet to replace"
    )
    _add_where(line)
    line.add_json()
    args = line.parse()
    with connect() as client, _suggesting_overwrite():
        files = client.get_data(
            args.names, args.dir, overwrite=args.overwrite, outdated=args.outdated, where=args.where
        )
    return _show(files, args.json, (f"{file['Name']} is in {file['Path']}" for file in files))


def data_ls(line: CommandLine) -> int:
    line.explain(
        "A folder stands for all the files below it.",
        examples=[
            "dirac-wms data ls",
            "dirac-wms data ls -l /atlas/raw '/atlas/**/*.log'",
            "dirac-wms data ls /atlas/raw --where 'Run >= 1000 && Quality == \"OK\"'",
        ],
    )
    line.add_argument("names", nargs="*", metavar="LFN", help=f"{_NAMES} (default: all that you can read)")
    line.add_argument(
        "-l", "--long", action="store_true", help="with size, owner, time, elements and readers"
    )
    _add_where(line)
    line.add_json()
    args = line.parse()
    with connect() as client:
        files = client.list_data(args.names or "/", where=args.where)
        if args.json:
            print_json(list(files))
        elif args.long:
            show_table(("Name", "Size", "Owner", "Created", "Elements", "Readers"), map(_long_row, files))
        else:
            for file in files:
                print(printable(file["Name"]))
    return OK


def data_meta(line: CommandLine) -> int:
    line.explain(
        "Without --set or --unset it only shows. A value is a number if it is written as that\n"
        "number plainly is, so 007 and 1.10 are text. Tag='\"12\"' forces text.",
        examples=[
            "dirac-wms data meta /atlas/raw/run7.root",
            "dirac-wms data meta '/atlas/raw/run7*' --set Quality=BAD --unset Checked",
        ],
    )
    line.add_argument("names", nargs="+", metavar="LFN", help=_NAMES)
    _add_pairs(line, "--set", "add or change a key")
    line.add_argument("--unset", action="append", default=[], metavar="KEY", help="remove a key")
    _add_where(line)
    line.add_json()
    args = line.parse()
    with connect() as client:
        if args.set or args.unset:
            names = client.set_metadata(args.names, _metadata(args.set), unset=args.unset, where=args.where)
            return _show(names, args.json, [f"Changed the metadata of {plural(len(names), 'file')}"])
        files = {file["Name"]: file["Metadata"] for file in client.list_data(args.names, where=args.where)}
    lines = (
        "  ".join([name, *(f"{key}={show_value(value)}" for key, value in metadata.items())])
        for name, metadata in files.items()
    )
    return _show(files, args.json, lines)


def data_rm(line: CommandLine) -> int:
    line.explain(
        "A file that was entered with `data register` stays on its storage element.",
        examples=[
            "dirac-wms data rm -r /atlas/scratch",
            "dirac-wms data rm /atlas/raw/run7.root --se north-disk",
        ],
    )
    line.add_argument("names", nargs="+", metavar="LFN", help=_NAMES)
    line.add_argument("--se", default="", help="remove only the replicas there, but never the last good one")
    line.add_argument("-r", "--recursive", action="store_true", help="allow folders")
    line.add_argument(
        "--gaps", action="store_true", help="keep the files, and forget what failed jobs were to write"
    )
    line.add_json()
    args = line.parse()
    with connect() as client:
        names = client.remove_data(args.names, element=args.se, recursive=args.recursive, gaps=args.gaps)
    what = f"{plural(len(names), 'replica')} from {args.se}" if args.se else plural(len(names), "file")
    return _show(names, args.json, [f"Removed {what}"])


def data_replicas(line: CommandLine) -> int:
    line.explain(
        "A replica is good, suspect (the server will check it), bad, copying or failed.",
        examples=["dirac-wms data replicas /atlas/raw/run7.root"],
    )
    line.add_argument("names", nargs="+", metavar="LFN", help=_NAMES)
    line.add_json()
    args = line.parse()
    with connect() as client:
        files = client.list_data(args.names)
        replicas = [{"Name": file["Name"], **replica} for file in files for replica in file["Replicas"]]
    if args.json:
        print_json(replicas)
    else:
        columns = ("Name", "Element", "State", "Path", "Error")
        show_table(columns, ([replica[name] for name in columns] for replica in replicas))
    return OK


def data_replicate(line: CommandLine) -> int:
    line.explain(
        "The server makes the copies and verifies them, so they go on if you stop waiting.",
        examples=["dirac-wms data replicate /atlas/raw --to south-disk"],
    )
    line.add_argument("names", nargs="+", metavar="LFN", help=_NAMES)
    line.add_argument("--to", required=True, metavar="SE", help="the storage element")
    line.add_argument("--no-wait", action="store_true", help="only ask; `data replicas` shows how it goes")
    line.add_argument(
        "--timeout", type=duration_seconds, metavar="SECONDS", help="stop waiting after this long"
    )
    line.add_json()
    args = line.parse()
    with connect() as client:
        files = client.replicate_data(
            args.names, args.to, wait=not args.no_wait, timeout_seconds=args.timeout
        )
    there = sum(args.to in _elements(file) for file in files)
    rest = f", and {len(files) - there:,} asked for" if there < len(files) else ""
    return _show(files, args.json, [f"{plural(there, 'file')} on {args.to}{rest}"])


def data_register(line: CommandLine) -> int:
    line.explain(
        "The server reads the file through once, for its size and checksum. On WebDAV it\n"
        "asks for the size and Adler-32 instead, unless --sha256 is given.",
        examples=[
            "dirac-wms data register /atlas/raw/run9.root --se north-disk --path atlas/user/ana/run9.root"
        ],
    )
    line.add_argument("name", metavar="LFN", help="its logical name")
    line.add_argument("--se", required=True, help="the storage element that has it")
    line.add_argument("--path", required=True, help="its path there, which is under GROUP/user/OWNER/")
    line.add_argument("--sha256", type=sha256, metavar="HASH", help="refuse it unless this is its checksum")
    _add_pairs(line, "--meta", "its metadata")
    line.add_json()
    args = line.parse()
    with connect() as client:
        file = client.register_data(
            args.name, args.se, args.path, sha256=args.sha256 or "", metadata=_metadata(args.meta)
        )
    return _show([file], args.json, [f"Registered {file['Name']} ({plural(file['Size'], 'byte')})"])


def data_elements(line: CommandLine) -> int:
    line.explain("With the sites that each is close to.", examples=["dirac-wms data elements"])
    line.add_json()
    args = line.parse()
    with connect() as client:
        elements = client.storage_elements()
    if args.json:
        print_json(elements)
    else:
        rows = ((element["Name"], element["Type"], ",".join(element["Sites"])) for element in elements)
        show_table(("Name", "Type", "Sites"), rows)
    return OK


def _add_pairs(line: CommandLine, option: str, what: str) -> None:
    line.add_argument(option, action="append", default=[], metavar="KEY=VALUE", help=what)


class _OneQuery(argparse.Action):
    """If the last one won, `data meta` would change files that the first was to leave out."""

    def __call__(self, parser: object, args: argparse.Namespace, query: object, _: object = None) -> None:
        if args.where is not None:
            raise argparse.ArgumentError(self, "give only one query: to have several, join them with &&")
        args.where = query


def _add_where(line: CommandLine) -> None:
    line.add_argument(
        "--where", action=_OneQuery, metavar="QUERY", help="only files whose metadata match this expression"
    )


def _metadata(pairs: Iterable[str]) -> Metadata:
    parts = [pair.partition("=") for pair in pairs]
    for key in (key for key, equals, _ in parts if not equals):
        raise BadInput(f"metadata is given as KEY=VALUE, and {key[:80]!r} has no =")
    return checked((key, read_value(text)) for key, _, text in parts)


def _long_row(file: DataRecord) -> tuple[object, ...]:
    where, readers = ",".join(_elements(file)), ", ".join(file["Readers"])
    created = file["Created"] + (f", outdated by job {file['OutdatedBy']}" if "OutdatedBy" in file else "")
    return file["Name"], file["Size"], file["Owner"], created, where, readers


def _elements(file: DataRecord) -> list[str]:
    return [replica["Element"] for replica in file["Replicas"] if replica["State"] in USABLE]


def _show(result: object, as_json: bool, lines: Iterable[str]) -> int:
    if as_json:
        print_json(result)
    else:
        for text in lines:
            print(printable(text))
    return OK


@contextmanager
def _suggesting_overwrite() -> Iterator[None]:
    try:
        yield
    except Conflict as error:
        way = (
            "--outdated fetches it all the same" if "outdated" in error.details else "--overwrite replaces it"
        )
        raise Conflict(f"{error.message}; {way}") from None
