"""Backing up, restoring, upgrading and moving a server's databases."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.exit_codes import OK
from dirac_wms.cli.text import note, plural, print_json, printable, warn
from dirac_wms.cli.values import count, one_id
from dirac_wms.core.errors import BadInput

if TYPE_CHECKING:
    from dirac_wms.server.upkeep.installation import Installation


def db_backup(line: CommandLine) -> int:
    line.explain(
        "It adds a folder to FOLDER, named by the time, with the Job DB and the Provenance\n"
        "DB as of one instant, and the sandboxes. It leaves out the settings, the keys and\n"
        "the files on storage elements. Run it as the server's account.",
        examples=["dirac-wms db backup /backups/wms --state state --keep 7"],
    )
    line.add_argument("folder", type=Path, metavar="FOLDER", help="where the backups are kept")
    line.add_argument("--keep", type=count, metavar="N", help="then remove all but the newest N")
    args, server = _parse(line)
    from dirac_wms.server.upkeep.backup import back_up

    report = back_up(server, args.folder.absolute(), args.keep or 0)
    for sha256 in report["Damaged"]:
        warn(f"the sandbox {sha256} is damaged in the server's store, and was left out")
    if args.json:
        print_json(report)
    else:
        print(printable(report["Backup"]))
        note(f"Not in the backup: {'; '.join(report['LeftOut'])}.")
    return OK


def db_restore(line: CommandLine) -> int:
    line.explain(
        "The databases must be new or empty, and may be of another kind than the backup's.\n"
        "Every pilot is ended and its jobs run again. New ids start far above the backup's,\n"
        "so that none that was given out since is used again.",
        examples=["dirac-wms db restore /backups/wms --state state"],
    )
    line.add_argument("backup", type=Path, metavar="BACKUP", help="a backup, or their folder for the newest")
    line.add_argument(
        "--next-job-id", type=one_id, metavar="ID", help="if you know one that was never given out"
    )
    args, server = _parse(line)
    from dirac_wms.server.upkeep.restore import restore

    report = restore(server, args.backup.absolute(), args.next_job_id or 0)
    if report["LostSandboxes"]:
        warn(f"the backup has lost {plural(report['LostSandboxes'], 'sandbox file')}; all else is restored")
    if report["NextJobID"] >= 2**31:
        warn("job ids are now past XML-RPC's integers; to avoid that, restore again with --next-job-id")
    warn(
        f"tokens made after {report['Time']} don't work. Those revoked after it stay revoked only if the"
        f" state folder or a later backup knew of that: {report['RevokedTokens']} found"
    )
    if args.json:
        print_json(report)
    else:
        print(f"Restored the state of {report['Time']}: {_rows(report['Rows'])}")
        print(f"{plural(report['Requeued'], 'job')} will run again. The next job id is {report['NextJobID']}")
    return OK


def db_upgrade(line: CommandLine) -> int:
    line.explain(
        "A server does this as it starts. Use it to upgrade first, with every server stopped.",
        examples=["dirac-wms db upgrade --state state --config server.yaml"],
    )
    args, server = _parse(line)
    from dirac_wms.server.upkeep.moving import upgrade

    done = upgrade(server)
    if args.json:
        print_json(done)
        return OK
    for one in done:
        change = "already" if one["From"] == one["To"] else f"upgraded from {one['From'] or 'nothing'}"
        print(f"{one['Database']}: at revision {one['To']}, {change}")
    return OK


def db_copy(line: CommandLine) -> int:
    line.explain(
        "Stop the server first. The targets must exist and be empty, and every table is read\n"
        "back and compared. Then start the server with the new database_url and\n"
        "provenance_url: running jobs carry on.",
        examples=[
            "dirac-wms db copy --state state --to-config new-server.yaml",
            "dirac-wms db copy --state state --to mysql://wms@db/jobs --provenance-to mysql://wms@db/past",
        ],
    )
    line.add_argument("--to", default="", metavar="URL", help="the new Job DB")
    line.add_argument("--provenance-to", default="", metavar="URL", help="the new Provenance DB")
    line.add_argument(
        "--to-config",
        type=Path,
        metavar="FILE",
        help="take both from these settings, so `ps` shows no password",
    )
    args, server = _parse(line)
    from dirac_wms.db.kinds import KINDS
    from dirac_wms.server.main import load_settings
    from dirac_wms.server.upkeep.moving import copy

    new = load_settings(args.to_config, ())
    given = (args.to or new.database_url, args.provenance_to or new.provenance_url)
    urls = {kind: url for kind, url in zip(KINDS, given, strict=True) if url}
    if not urls:
        raise BadInput("there is no target: give --to and --provenance-to, or --to-config with their URLs")
    rows = copy(server, urls)
    for kind in set(KINDS).difference(urls):
        warn(f"the {kind.title} had no target, and stays where it is")
    if args.json:
        print_json({"Rows": rows})
    else:
        print(f"Copied and verified {_rows(rows)}")
    return OK


def _parse(line: CommandLine) -> tuple[argparse.Namespace, "Installation"]:
    """Adds the options by which `serve` finds its databases."""
    line.add_argument("--state", required=True, type=Path, metavar="DIR", help="the server's state folder")
    line.add_argument("--db", metavar="URL", help="its Job DB, as for `serve`")
    line.add_settings()
    line.add_json()
    args = line.parse()
    from dirac_wms.server.main import load_settings
    from dirac_wms.server.upkeep.installation import Installation

    overrides = [*args.set, f"database_url={args.db}"] if args.db else args.set
    return args, Installation(args.state.absolute(), load_settings(args.config, overrides))


def _rows(counts: dict[str, int]) -> str:
    return " and ".join(f"{plural(rows, 'row')} of the {title}" for title, rows in counts.items())
