"""The sites that agents have registered, and which of them get work."""

from typing import Literal

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.tables import show_table
from dirac_wms.cli.display.text import print_json, printable
from dirac_wms.cli.exit_codes import OK


def sites(line: CommandLine) -> int:
    line.explain(
        "A row for each Computing Element (CE), with the cores and memory of one pilot.\n"
        "`sites ban`, `sites drain` and `sites allow` change a site's state.",
        examples=["dirac-wms sites"],
    )
    line.add_json()
    args = line.parse()
    with connect() as client:
        found = client.sites()
    if args.json:
        print_json(found)
        return OK
    numbers = ("Cores", "MemoryMB", "Pilots", "QueuedPilots", "IdleCores")
    presence = ["Agent"] if any(site.get("Presence") for site in found) else []
    rows = (
        (
            *(site["Site"], site["State"], ce["Name"], ce["Type"], "yes" if ce["Available"] else "no"),
            *(site["Presence"] for _ in presence),
            *(ce[name] for name in numbers),
            *(",".join(ce["StorageElements"]), site["Reason"] or ce["Reason"]),
        )
        for site in found
        for ce in site["CEs"]
    )
    show_table(("Site", "State", "CE", "Type", "Available", *presence, *numbers, "Storage", "Reason"), rows)
    return OK


def sites_ban(line: CommandLine) -> int:
    line.explain(
        "For operators. The jobs that run there go on, unless you say --now.",
        examples=['dirac-wms sites ban north --reason "corrupt scratch disks" --now'],
    )
    return _set_state(line, "Banned")


def sites_drain(line: CommandLine) -> int:
    line.explain(
        "For operators. As `sites ban`, and each pilot leaves as soon as it is idle.",
        examples=['dirac-wms sites drain north --reason "maintenance on Monday"'],
    )
    return _set_state(line, "Draining")


def sites_allow(line: CommandLine) -> int:
    line.explain("For operators.", examples=["dirac-wms sites allow north"])
    return _set_state(line, "Active")


def _set_state(line: CommandLine, state: Literal["Active", "Banned", "Draining"]) -> int:
    line.add_argument("site", metavar="SITE", help="its name in `sites`")
    line.add_argument(
        "--reason", default="", metavar="TEXT", help="`sites` shows it while the site is closed"
    )
    line.set_defaults(now=False)
    if state != "Active":
        line.add_argument(
            "--now", action="store_true", help="also reschedule its running jobs, at no cost to their retries"
        )
    line.add_json()
    args = line.parse()
    with connect() as client:
        client.set_site_state(args.site, state, reason=args.reason, evict=args.now)
    if args.json:
        print_json({"Site": args.site, "State": state})
    else:
        print(printable(f"Site {args.site} is {state}"))
    return OK
