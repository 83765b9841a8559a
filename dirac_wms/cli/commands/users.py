"""The commands that add, suspend and remove users."""

from collections.abc import Callable

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.commands.access import add_expiry, lifetime_seconds
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.tables import show_table
from dirac_wms.cli.display.text import print_json, printable, warn
from dirac_wms.cli.exit_codes import OK, REFUSED
from dirac_wms.client import Client


def users_list(line: CommandLine) -> int:
    line.explain(
        "For operators. A user is whoever has a token, a job or a file, or has signed on.\n"
        "Jobs counts the submissions that have not ended.",
        examples=["dirac-wms users list"],
    )
    line.add_json()
    args = line.parse()
    with connect() as client:
        users = client.users()
    if args.json:
        print_json(users)
    else:
        columns = ("Name", "State", "Groups", "Roles", "Tokens", "Jobs", "Files", "Since", "Reason")
        shown = (
            {**u, "Groups": ",".join(u["Groups"]), "Roles": ",".join(u["Roles"]), "Since": u["Since"] or ""}
            for u in users
        )
        show_table(columns, ([user[name] for name in columns] for user in shown))
    return OK


def users_add(line: CommandLine) -> int:
    line.explain(
        "For operators. It prints a string for `dirac-wms login` and nothing else, and that\n"
        "can't be read again.",
        examples=["dirac-wms users add ana --group atlas --expires 365d"],
    )
    line.add_argument("user", metavar="NAME")
    line.add_argument("--group", default="users", help="default: users")
    line.add_argument("--role", choices=("user", "operator"), default="user", help="default: user")
    add_expiry(line)
    line.add_argument(
        "--returning",
        action="store_true",
        help="this is the person who was removed, with their jobs and files",
    )
    line.add_json()
    args = line.parse()
    seconds = lifetime_seconds(args.expires)
    with connect() as client:
        made = client.add_user(
            args.user,
            group=args.group,
            role=args.role,
            lifetime_seconds=seconds,
            returning=args.returning,
        )
    if args.json:
        print_json(made)
    else:
        print(made["Login"])
    return OK


def users_suspend(line: CommandLine) -> int:
    line.explain(
        "For operators. Their access stops at once. Their running jobs go back to waiting,\n"
        "at no cost to their retries, and none starts until `users resume`.",
        examples=["dirac-wms users suspend ana --reason 'laptop stolen'"],
    )
    return _bar(line, Client.suspend_user, "suspended", "")


def users_remove(line: CommandLine) -> int:
    line.explain(
        "For operators. It kills their jobs, revokes their tokens, cancels their uploads and\n"
        "drops their credentials. Their files and results stay, for `users hand-over`.",
        examples=["dirac-wms users remove ana --reason 'has left'"],
    )
    return _bar(line, Client.remove_user, "removed", ". Their files and results stay, for `users hand-over`")


def users_resume(line: CommandLine) -> int:
    line.explain(
        "For operators. Their tokens work again, and their jobs start.",
        examples=["dirac-wms users resume ana"],
    )
    line.add_argument("user", metavar="NAME")
    line.add_json()
    args = line.parse()
    with connect() as client:
        client.resume_user(args.user)
    return _say(args.json, {"Name": args.user, "State": "active"}, f"Resumed {args.user}")


def users_group(line: CommandLine) -> int:
    line.explain(
        "For operators. All their tokens move to the group, and keep their secrets. Jobs\n"
        "that they have submitted finish in the old group, and their files stay in it.",
        examples=["dirac-wms users group ana lhcb"],
    )
    line.add_argument("user", metavar="NAME")
    line.add_argument("group", metavar="GROUP")
    line.add_json()
    args = line.parse()
    with connect() as client:
        client.set_user_group(args.user, args.group)
    return _say(args.json, {"Name": args.user, "Group": args.group}, f"Moved {args.user} to {args.group}")


def users_hand_over(line: CommandLine) -> int:
    line.explain(
        "For operators. HEIR gets NAME's catalogue files, under the same names, and the jobs\n"
        "that have ended, with their output. Those jobs are archived. It can be repeated.",
        examples=["dirac-wms users hand-over ana bob"],
    )
    line.add_argument("user", metavar="NAME")
    line.add_argument("heir", metavar="HEIR")
    line.add_json()
    args = line.parse()
    with connect() as client:
        handed = client.hand_over_files(args.user, args.heir)
    _say(args.json, handed, f"Handed over to {args.heir}: files {handed['files']}, jobs {handed['jobs']}")
    for job in () if args.json else handed["left"]:
        warn(f"job {job['JobID']} stays with {args.user} until you repeat this: {job['Reason']}")
    return REFUSED if handed["left"] else OK


def _bar(line: CommandLine, act: Callable[..., None], state: str, advice: str) -> int:
    line.add_argument("user", metavar="NAME")
    line.add_argument("--reason", default="", metavar="TEXT", help="they see it too, when they are refused")
    line.add_json()
    args = line.parse()
    with connect() as client:
        act(client, args.user, reason=args.reason)
    return _say(args.json, {"Name": args.user, "State": state}, f"{state.capitalize()} {args.user}{advice}")


def _say(as_json: bool, value: object, text: str) -> int:
    if as_json:
        print_json(value)
    else:
        print(printable(text))
    return OK
