"""The command that reports who used which resources."""

import sys
from collections.abc import Callable
from pathlib import Path

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.text import note, plural, print_json
from dirac_wms.cli.display.usage import show_report
from dirac_wms.cli.exit_codes import OK
from dirac_wms.cli.values import one_id
from dirac_wms.client.accounting import report
from dirac_wms.core.errors import BadInput
from dirac_wms.core.usage import FIGURES, Figure, Row, write_csv


def accounting(line: CommandLine) -> int:
    line.explain(
        "Of live and archived jobs alike. A user sees their own use, an agent's token\n"
        "its sites', and an operator everything. Times are UTC, and are written like\n"
        "2026-12, 2026-12-19, 2026-12-19T09:41, today, yesterday, or 7d for 7 days ago.",
        examples=[
            "dirac-wms accounting --by group,owner --since 2026-11 --until 2026-12",
            "dirac-wms accounting --by outcome,cause --parent 11",
            "dirac-wms accounting --by day,site --plot sites.png",
            "dirac-wms accounting --by month,owner --since 1y --csv > year.csv",
        ],
    )
    line.add_argument(
        "--by",
        action="append",
        metavar="NAMES",
        help="any of owner (the default), group, site, type, parent, outcome and cause, and one of hour, "
        "day and month, with commas",
    )
    line.add_argument(
        "--since", default="", metavar="TIME", help="the start (default: 30 days before the end)"
    )
    line.add_argument("--until", default="", metavar="TIME", help="the end, which is left out (default: now)")
    for name in ("owner", "group", "site"):
        line.add_argument(f"--{name}", default="", help=f"only this {name}'s jobs")
    line.add_argument("--type", default="", help="only jobs of this JobType")
    line.add_argument("--parent", type=one_id, default=0, metavar="ID", help="only this job's subjobs")
    line.add_json()
    line.add_argument("--csv", action="store_true", help="print the rows as CSV")
    line.add_argument("--plot", type=Path, metavar="FILE", help="also draw it, in a .svg or .png file")
    line.add_argument("--figure", type=str.lower, choices=FIGURES, help="what to draw (default: core)")
    args = line.parse()
    if args.json and args.csv:
        line.error("give --json or --csv, not both")
    if args.figure and not args.plot:
        line.error("--figure needs --plot")
    draw = _plotter(args.plot) if args.plot else None
    by = ",".join(args.by or ["owner"]).replace(",", " ").split()
    filters = {name: getattr(args, name) for name in ("since", "until", "owner", "group", "site", "parent")}
    with connect() as client:
        found = report(client.session, by, job_type=args.type, **filters)
    if draw:
        if args.figure == "idle" and any(
            r["IdleCoreSeconds"] is None for r in (found["Total"], *found["Rows"])
        ):
            raise BadInput(
                "idle time belongs to no user or job: it takes a report of whole sites, by site or time"
            )
        draw(found, FIGURES[args.figure or "core"], args.plot)
    if args.json:
        print_json(found)
    elif args.csv:
        write_csv(found, sys.stdout)
    else:
        show_report(found)
        since, until = (found[end][:19].replace("T", " ") for end in ("Since", "Until"))
        running = found["Total"]["Running"]
        note(
            f"From {since} to {until} UTC"
            + (f", with {plural(running, 'job')} still running" if running else "")
        )
    return OK


def _plotter(path: Path) -> Callable[[Row, Figure, Path], None]:
    if path.suffix.lower() not in (".svg", ".png"):
        raise BadInput(f"a plot's file must end with .svg or .png, unlike {path.name[:100]!r}")
    try:
        from dirac_wms.cli.display.usage_plot import draw
    except ImportError as error:
        raise BadInput(f"--plot needs matplotlib: pip install 'dirac-wms[plot]' ({error})") from None
    return draw
