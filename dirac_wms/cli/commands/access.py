"""Logging in, and tokens."""

import math
import os
import sys
from pathlib import Path

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.tables import show_table
from dirac_wms.cli.display.text import print_json, printable, warn
from dirac_wms.cli.exit_codes import OK
from dirac_wms.cli.values import duration_seconds, one_id
from dirac_wms.client import Client
from dirac_wms.client.bearer import with_bearer_token
from dirac_wms.client.credentials import (
    LOGIN_BYTES,
    find_endpoint,
    login_path,
    make_endpoint,
    read_login,
    save_login,
)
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
    add_expiry(line)
    line.add_argument("--login", action="store_true", help="print a string for `dirac-wms login` instead")
    line.add_json()
    args = line.parse()
    seconds = lifetime_seconds(args.expires)
    with connect() as client:
        server = client.whoami()
        token = client.create_token(
            args.owner,
            role=args.role,
            group=args.group,
            sites=args.site,
            lifetime_seconds=seconds,
        )
    login = make_endpoint(server["url"], token, server["fingerprint"]).login_string()
    if args.json:
        print_json({"Token": token, "Login": login})
    else:
        print(login if args.login else token)
    return OK


def token_list(line: CommandLine) -> int:
    line.explain(
        "For operators. The tokens themselves aren't stored. From is the operator's token that\n"
        "an agent exchanged for this one, and Pilots are those that revoking it would end.",
        examples=["dirac-wms token list"],
    )
    line.add_json()
    args = line.parse()
    with connect() as client:
        tokens = client.tokens()
    if args.json:
        print_json(tokens)
    else:
        columns = (
            "TokenID",
            "Owner",
            "Group",
            "Role",
            "Sites",
            "From",
            "Pilots",
            "Created",
            "Expires",
            "Revoked",
        )
        shown = ({**token, "Sites": ",".join(token["Sites"])} for token in tokens)
        show_table(columns, ([token[name] or "" for name in columns] for token in shown))
    return OK


def token_revoke(line: CommandLine) -> int:
    line.explain(
        "For operators. Its pilots, its portal sessions and the credentials that it delegated\n"
        "end too, as do the agents' tokens that came from it.",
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


def token_renew(line: CommandLine) -> int:
    line.explain(
        "For operators. The secret stays, so its holder has nothing to do. It also revives a\n"
        "token that has expired.",
        examples=["dirac-wms token renew 3 --expires 90d"],
    )
    line.add_argument("id", type=one_id, metavar="ID", help="its TokenID in `token list`")
    line.add_argument(
        "--expires",
        type=_expiry,
        required=True,
        metavar="DURATION",
        help="from now, such as 90d, or never",
    )
    line.add_json()
    args = line.parse()
    seconds = lifetime_seconds(args.expires)
    with connect() as client:
        expires = client.renew_token(args.id, seconds)
    if args.json:
        print_json({"TokenID": args.id, "Expires": expires})
    else:
        print(f"Token {args.id} expires at {expires}" if expires else f"Token {args.id} never expires")
    return OK


def token_rotate(line: CommandLine) -> int:
    line.explain(
        "The token gets a new secret, and keeps its rights, its expiry and its pilots. If it is\n"
        "that of your saved login, the new one is saved, and an agent that runs on it follows.\n"
        "Otherwise the new one is printed, and can't be read again.",
        examples=["dirac-wms token rotate", "dirac-wms token rotate 3 --overlap 1d --login"],
    )
    line.add_argument(
        "id", type=one_id, nargs="?", default=0, metavar="ID", help="for operators (default: the one in use)"
    )
    line.add_argument(
        "--overlap",
        type=duration_seconds,
        default=600,
        metavar="DURATION",
        help="how long the old secret still works (default: 10m; at most 7d)",
    )
    line.add_argument("--login", action="store_true", help="print a string for `dirac-wms login` instead")
    line.add_json()
    args = line.parse()
    if args.overlap > 7 * 24 * 3600:
        raise BadInput("--overlap may be at most 7d")
    used = find_endpoint()
    try:
        saved = read_login(Path(login_path()).read_text("utf-8-sig", "replace"))
    except (BadInput, OSError):
        saved = None
    with connect() as client:
        me = client.whoami()
        token = client.rotate_token(args.id, overlap_seconds=args.overlap)
    path, is_own = None, args.id in (0, me["tokenId"])
    if is_own and saved and saved.token == used.token:
        try:
            path = save_login(make_endpoint(saved.url, token, saved.fingerprint))
        except OSError as error:
            warn(f"the new token can't be saved, so give it to `dirac-wms login`: {error.strerror}")
            args.login = True
    in_environment = is_own and bool(os.environ.get("DIRAC_WMS_TOKEN", "").strip())
    if in_environment:
        warn("put the new token in DIRAC_WMS_TOKEN before the overlap ends")
    login = make_endpoint(me["url"], token, me["fingerprint"]).login_string()
    if args.json:
        print_json({"Token": token, "Login": login, "file": path})
    elif path and not in_environment and not args.login:
        print(printable(f"Rotated token {me['tokenId']}; saved in {path}"))
    else:
        print(login if args.login else token)
    return OK


def add_expiry(line: CommandLine) -> None:
    line.add_argument(
        "--expires", type=_expiry, metavar="DURATION", help="such as 12h or 90d (default: never)"
    )


def _expiry(text: str) -> float | None:
    return None if text == "never" else duration_seconds(text)


def lifetime_seconds(expires: float | None) -> int:
    if expires == 0:
        raise BadInput("--expires must be more than 0; say `never` for a token that never expires")
    return math.ceil(expires or 0)


def _ask_for_login() -> str:
    if not sys.stdin.isatty():
        return sys.stdin.buffer.read(LOGIN_BYTES).decode("utf-8-sig", "replace")
    import getpass

    try:
        return getpass.getpass("Paste the login string (it won't be shown): ")
    except EOFError:
        return ""
