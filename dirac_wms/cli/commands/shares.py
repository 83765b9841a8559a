"""Weights, and limits on running jobs and cores."""

import argparse
import math
from collections.abc import Sequence
from typing import Any

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.tables import show_table
from dirac_wms.cli.display.text import print_json
from dirac_wms.cli.exit_codes import OK
from dirac_wms.client.shares import Ceiling, list_limits, list_shares, set_limit, set_share


def shares(line: CommandLine) -> int:
    line.explain(
        "Share is the part that is due now, among the groups that have jobs or among one\n"
        "group's owners. Used is the part of their past use, which fades with time.\n"
        "`shares set` changes a weight.",
        examples=["dirac-wms shares"],
    )
    line.add_json()
    args = line.parse()
    with connect() as client:
        return _show_shares(list_shares(client.session), args.json)


def shares_set(line: CommandLine) -> int:
    line.explain(
        "For operators. Groups share the machines by their weights, and owners their\n"
        "group's part by theirs. Every weight is 1 until it is set.",
        examples=[
            "dirac-wms shares set 2 --group atlas",
            "dirac-wms shares set 0.5 --group atlas --owner ana",
            "dirac-wms shares set default --group atlas",
        ],
    )
    line.add_argument("weight", type=_weight, metavar="WEIGHT", help="a number above 0, or `default`")
    line.add_argument("--group", default="", help="this group or, with --owner, within this group")
    line.add_argument("--owner", default="", help="this owner; with no --group, in every group")
    line.add_json()
    args = line.parse()
    with connect() as client:
        set_share(client.session, args.weight, group=args.group, owner=args.owner)
        return _show_shares(list_shares(client.session), args.json)


def limits(line: CommandLine) -> int:
    line.explain(
        "Jobs and Cores are what counts against each now. `limits set` changes one.",
        examples=["dirac-wms limits"],
    )
    line.add_json()
    args = line.parse()
    with connect() as client:
        return _show_limits(list_limits(client.session), args.json)


def limits_set(line: CommandLine) -> int:
    line.explain(
        "For operators. A limit covers the jobs that agree with all the names that you\n"
        "give. Jobs that run already go on. With a limit of 0 none starts.",
        examples=[
            "dirac-wms limits set --owner ana --jobs 200",
            "dirac-wms limits set --site north --type Merge --cores 64",
            "dirac-wms limits set --owner ana --jobs none",
        ],
    )
    line.add_argument("--group", default="", help="this group's jobs")
    line.add_argument("--owner", default="", help="this owner's jobs")
    line.add_argument("--site", default="", help="the jobs at this site")
    line.add_argument("--type", default="", metavar="JOBTYPE", help="the jobs of this JobType")
    line.add_argument("--jobs", type=_ceiling, metavar="N", help="at most N jobs at once, or `none`")
    line.add_argument("--cores", type=_ceiling, metavar="N", help="at most N cores at once, or `none`")
    line.add_json()
    args = line.parse()
    names = {"group": args.group, "owner": args.owner, "site": args.site, "job_type": args.type}
    with connect() as client:
        set_limit(client.session, **names, max_jobs=args.jobs, max_cores=args.cores)
        return _show_limits(list_limits(client.session), args.json)


def _weight(text: str) -> float | None:
    if text.lower() == "default":
        return None
    try:
        if math.isfinite(weight := float(text)):
            return weight
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number or `default`, not {text[:50]!r}")


def _ceiling(text: str) -> Ceiling:
    if text.lower() == "none":
        return "none"
    if not (text.isascii() and text.isdigit() and len(text) <= 18):
        raise argparse.ArgumentTypeError(f"expected a whole number from 0, or `none`, not {text[:50]!r}")
    return int(text)


def _show_shares(found: Sequence[dict[str, Any]], as_json: bool) -> int:
    if as_json:
        print_json(found)
        return OK
    rows = (
        (
            *(share["Group"] or "(any)", share["Owner"] or "(all)", f"{share['Weight']:g}"),
            *(f"{share['Share']:.1%}", f"{share['Used']:.1%}", f"{share['CoreHours']:.2f}"),
            *(share["RunningCores"], share["Waiting"]),
        )
        for share in found
    )
    show_table(("Group", "Owner", "Weight", "Share", "Used", "CoreHours", "RunningCores", "Waiting"), rows)
    return OK


def _show_limits(found: Sequence[dict[str, Any]], as_json: bool) -> int:
    if as_json:
        print_json(found)
        return OK
    names, numbers = ("Group", "Owner", "Site", "JobType"), ("Jobs", "MaxJobs", "Cores", "MaxCores")
    rows = (
        [limit[name] or "(any)" for name in names]
        + ["none" if limit[name] is None else limit[name] for name in numbers]
        for limit in found
    )
    show_table((*names, *numbers), rows)
    return OK
