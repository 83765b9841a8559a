"""Logging in, and tokens."""

import math
import os
import sys

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.display import show_table
from dirac_wms.cli.exit_codes import OK
from dirac_wms.cli.reporter import connect
from dirac_wms.cli.text import print_json, printable, warn
from dirac_wms.cli.values import duration_seconds, one_id
from dirac_wms.client import Client
from dirac_wms.client.bearer import with_bearer_token
from dirac_wms.client.credentials import LOGIN_BYTES, find_endpoint, make_endpoint, read_login, save_login
from dirac_wms.core.errors import BadInput, WmsError


def login(line: CommandLine) -> int:
    line.explain(
        "A login string holds the server's URL, a token and the fingerprint of the\n"
        "server's certificate. `token create --login` prints one, and the server keeps\n"
        "its operator's in DIR/operator.login. It is saved once the server accepts it.\n"
        "With single sign-on, give the server's URL instead: each command then finds your\n"
        "issuer's token in BEARER_TOKEN, BEARER_TOKEN_FILE or the usual file bt_uUID.",
        examples=[
            "dirac-wms login",
            "dirac-wms login < state/operator.login",
            "dirac-wms login https://wms.example.org",
        ],
    )
    line.add_argument(
        "string",
        nargs="?",
        default="-",
        metavar="STRING",
        help="better left out and given on standard input, as other users can see a command's arguments",
    )
    line.add_json()
    args = line.parse()
    text = _ask_for_login() if args.string == "-" else args.string
    if "://" in text:
        saved = make_endpoint(text, "", os.environ.get("DIRAC_WMS_FINGERPRINT", ""))
    else:
        saved = read_login(text)
    endpoint = saved if saved.token else with_bearer_token(saved)
    with Client(endpoint.url, endpoint.token, endpoint.fingerprint) as client:
        me = client.whoami()
    path = save_login(saved)
    if args.json:
        print_json({**me, "url": endpoint.url, "file": path})
    else:
        print(printable(f"Logged in to {endpoint.url} as {me['owner']} ({me['role']}); saved in {path}"))
    try:
        overruled = find_endpoint() != endpoint
    except WmsError:
        overruled = True
    if overruled:
        warn("DIRAC_WMS_URL and DIRAC_WMS_TOKEN overrule this login while they are set")
    return OK


def token_create(line: CommandLine) -> int:
    line.explain(
        "For operators. It prints the token and nothing else, and that can't be read again.",
        examples=[
            "dirac-wms token create ana --group atlas --expires 90d --login",
            "dirac-wms token create north-agent --role agent --site north",
        ],
    )
    line.add_argument("owner", metavar="OWNER", help="whose it is; jobs submitted with it are theirs")
    line.add_argument("--role", choices=("user", "agent", "operator"), default="user", help="default: user")
    line.add_argument("--group", default="users", help="the owner's group (default: users)")
    line.add_argument(
        "--site", action="append", default=[], help="a site that an agent may serve; may be repeated"
    )
    line.add_argument(
        "--expires", type=duration_seconds, metavar="DURATION", help="such as 12h or 90d (default: never)"
    )
    line.add_argument("--login", action="store_true", help="print a string for `dirac-wms login` instead")
    line.add_json()
    args = line.parse()
    if args.expires == 0:
        raise BadInput("--expires must be more than 0; leave it out for a token that never expires")
    with connect() as client:
        server = client.whoami()
        token = client.create_token(
            args.owner,
            role=args.role,
            group=args.group,
            sites=args.site,
            lifetime_seconds=math.ceil(args.expires or 0),
        )
    login = make_endpoint(server["url"], token, server["fingerprint"]).login_string()
    if args.json:
        print_json({"Token": token, "Login": login})
    else:
        print(login if args.login else token)
    return OK


def token_list(line: CommandLine) -> int:
    line.explain("For operators. The tokens themselves aren't stored.", examples=["dirac-wms token list"])
    line.add_json()
    args = line.parse()
    with connect() as client:
        tokens = client.tokens()
    if args.json:
        print_json(tokens)
    else:
        columns = ("TokenID", "Owner", "Group", "Role", "Sites", "Created", "Expires", "Revoked")
        shown = ({**token, "Sites": ",".join(token["Sites"])} for token in tokens)
        show_table(columns, ([token[name] or "" for name in columns] for token in shown))
    return OK


def token_revoke(line: CommandLine) -> int:
    line.explain(
        "For operators. Pilots that were made with it lose their access too.",
        examples=["dirac-wms token revoke 3"],
    )
    line.add_argument("id", type=one_id, metavar="ID", help="its TokenID in `token list`")
    line.add_json()
    args = line.parse()
    with connect() as client:
        client.revoke_token(args.id)
    if args.json:
        print_json({"TokenID": args.id, "Revoked": True})
    else:
        print(f"Revoked token {args.id}")
    return OK


def _ask_for_login() -> str:
    if not sys.stdin.isatty():
        return sys.stdin.buffer.read(LOGIN_BYTES).decode("utf-8-sig", "replace")
    import getpass

    try:
        return getpass.getpass("Paste the login string (it won't be shown): ")
    except EOFError:
        return ""
