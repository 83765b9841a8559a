"""Delegated credentials."""

import os
import sys
from typing import Any

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.text import note, plural, print_json, printable
from dirac_wms.cli.exit_codes import OK
from dirac_wms.client import live
from dirac_wms.core.errors import BadInput
from dirac_wms.core.text import decode

# More than the server takes, so that it is the one to say so.
_READ_BYTES = 65 * 1024
_VARIABLES = ("BEARER_TOKEN_FILE", "X509_USER_PROXY")


def delegate(line: CommandLine) -> int:
    line.explain(
        "FILE holds a token or an X.509 proxy. A job with `DelegatedCredential = true;` finds it\n"
        "in the file that BEARER_TOKEN_FILE or X509_USER_PROXY names. Delegating again\n"
        "replaces it, in running jobs too.",
        examples=[
            "dirac-wms delegate /tmp/x509up_u1000",
            "dirac-wms delegate - < token.txt",
            "dirac-wms delegate --revoke token",
        ],
    )
    line.add_argument(
        "file",
        nargs="?",
        metavar="FILE",
        help="or - for standard input (default: BEARER_TOKEN_FILE, X509_USER_PROXY or /tmp/x509up_uUID)",
    )
    line.add_argument("--list", action="store_true", help="show what you have delegated")
    line.add_argument(
        "--revoke", nargs="?", const="all", choices=("token", "proxy", "all"), help="remove it (default: all)"
    )
    line.add_argument("--owner", default="", help="with --revoke, for operators: whose")
    line.add_json()
    args = line.parse()
    if sum(map(bool, (args.file, args.list, args.revoke))) > 1:
        line.error("give only one of FILE, --list and --revoke")
    if args.owner and not args.revoke:
        line.error("--owner goes only with --revoke")
    result: object
    with connect() as client:
        if args.revoke:
            count = live.revoke(client, "" if args.revoke == "all" else args.revoke, args.owner)
            result, lines = {"revoked": count}, [f"Revoked {plural(count, 'credential')}"]
        elif args.list:
            result = records = live.credentials(client)
            lines = [f"A {_describe(record)}" for record in records]
        else:
            result = record = live.delegate(client, _read(args.file or _usual_file()))
            lines = [f"Delegated a {_describe(record)}"]
    if args.json:
        print_json(result)
    elif lines:
        print("\n".join(lines))
    else:
        note("You have delegated no credential")
    return OK


def _describe(record: dict[str, Any]) -> str:
    end = f"{'expired' if record['Expired'] else 'expires'} at {record['Expires']}"
    whose = f"{record['Kind']} of {printable(record['Owner'])}"
    return f"{whose}, which {end if record['Expires'] else 'states no expiry'}"


def _usual_file() -> str:
    path = next(filter(None, map(os.environ.get, _VARIABLES)), "")
    if not path:
        path = f"/tmp/x509up_u{os.getuid()}"
        # Anyone could have put a file of that name there.
        if not os.path.exists(path) or os.stat(path).st_uid != os.getuid():
            raise BadInput("name the file that holds the token or proxy, or - for standard input")
    note(f"Reading {path}")
    return path


def _read(path: str) -> str:
    if path == "-":
        data = sys.stdin.buffer.read(_READ_BYTES)
    else:
        try:
            with open(path, "rb") as file:
                data = file.read(_READ_BYTES)
        except OSError as error:
            # Somebody may have given the token itself, which must not be shown.
            shown = path if len(path) < 40 or "/" in path else f"{path[:8]}..."
            raise BadInput(f"{shown}: {error.strerror}") from None
    return decode(data)
