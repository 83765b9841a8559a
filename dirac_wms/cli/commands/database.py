"""Backing up, restoring, upgrading and moving a server's databases."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.text import note, plural, print_json, printable, warn
from dirac_wms.cli.exit_codes import OK
from dirac_wms.cli.values import count, one_id
from dirac_wms.client import Client
from dirac_wms.core.errors import BadInput, Unavailable

if TYPE_CHECKING:
    from dirac_wms.server.upkeep.installation import Installation
    from dirac_wms.services.common.settings import ServerSettings
    from dirac_wms.services.restore.resumption import RestoreStatus

_NAMED = 20


def db_backup(line: CommandLine) -> int:
    line.explain(
        "It adds a folder to FOLDER, named by the time, with all that brings the server back\n"
        "on another machine: both databases as of one instant, the sandboxes, the files of its\n"
        "own store, its identity and its settings. Run it as the server's account.",
        examples=["dirac-wms db backup /backups/wms --state state --keep 7"],
    )
    line.add_argument("folder", type=Path, metavar="FOLDER", help="where the backups are kept")
    line.add_argument("--keep", type=count, metavar="N", help="then remove all but the newest N")
    args, server = _parse(line)
    from dirac_wms.server.upkeep.backup import back_up

    report = back_up(server, args.folder.absolute(), args.keep or 0)
    for name in report["Damaged"]:
        warn(f"the {'file' if name[0] == '/' else 'sandbox'} {name} is missing or damaged, and was left out")
    for warning in report["Warnings"]:
        warn(warning)
    if args.json:
        print_json(report)
    else:
        print(printable(report["Backup"]))
        note(f"Not in the backup: {'; '.join(report['LeftOut'])}.")
    if report["Outage"]:
        raise Unavailable(f"the backup lacks files, so no older one was removed: {report['Outage']}")
    return OK


def db_restore(line: CommandLine) -> int:
    line.explain(
        "The databases must be new or empty, and may be of another kind than the backup's. The\n"
        "settings are the backup's, with SQLite in DIR unless you name other places. Jobs that\n"
        "hadn't ended are held, and no file is deleted, until `db resume`.",
        examples=[
            "dirac-wms db restore /backups/wms --state state",
            "dirac-wms db restore /backups/wms --state trial --trial",
        ],
    )
    line.add_argument("backup", type=Path, metavar="BACKUP", help="a backup, or their folder for the newest")
    line.add_argument(
        "--next-job-id", type=one_id, metavar="ID", help="if you know one that was never given out"
    )
    line.add_argument(
        "--trial", action="store_true", help="the original lives on, so this one never deletes a file"
    )
    args = _add_options(line)
    from dirac_wms.server.upkeep.restore import find_backup, restore, settings_of

    backup = find_backup(args.backup.absolute())
    server = _server(args, None if args.config else settings_of(backup, args.set))
    report = restore(server, backup, args.next_job_id or 0, args.trial)
    if report["LostSandboxes"]:
        warn(f"the backup has lost {plural(report['LostSandboxes'], 'sandbox file')}")
    for name in report["LostFiles"][:_NAMED]:
        warn(f"{name} has no replica left")
    if len(report["LostFiles"]) > _NAMED:
        warn("so have more files, which `dirac-wms data ls` shows")
    for outage in report["Outages"]:
        warn(f"{outage}. The server checks the replicas there once it can")
    if report["NextJobID"] >= 2**31:
        warn("job ids are now past XML-RPC's integers; to avoid that, restore again with --next-job-id")
    if args.json:
        print_json(report)
        return OK
    print(f"Restored the state of {report['Time']}: {_rows(report['Rows'])}")
    print(f"The next job id is {report['NextJobID']}.")
    print(
        f"Tokens that were revoked after it, and stay so: {report['RevokedTokens']}. Later ones don't work."
    )
    if report["Delegators"]:
        print(
            printable(
                f"No credential is restored. These must delegate again: {', '.join(report['Delegators'])}."
            )
        )
    _show_status(report["Status"])
    address = f", where logins expect it: {report['URL']}" if report["URL"] and not args.trial else ""
    print(printable(f"Start the server with `dirac-wms serve --state {args.state}`{address}"))
    return OK


def db_resume(line: CommandLine) -> int:
    line.explain(
        "For operators, on a running server. After a restore, jobs that hadn't ended are held,\n"
        "since they may have been cancelled after the backup, and no file is deleted. Kill\n"
        "what shouldn't run, make sure that the old server is gone, and then let all go on.",
        examples=["dirac-wms db resume --dry-run", "dirac-wms db resume --owner ana", "dirac-wms db resume"],
    )
    line.add_argument(
        "--owner", action="append", default=[], help="let only this owner's jobs go on; may be repeated"
    )
    line.add_argument("--state", type=Path, metavar="DIR", help="use the operator's login in this folder")
    line.add_argument("--dry-run", action="store_true", help="only show what waits")
    line.add_json()
    args = line.parse()
    if args.state and not (args.state / "url").exists():
        raise BadInput(f"no server is running in {args.state}: start it with `dirac-wms serve` first")
    with (
        Client.from_login((args.state / "operator.login").read_text()) if args.state else connect() as client
    ):
        call = client.session.call
        status = call("getRestoreStatus") if args.dry_run else call("resumeAfterRestore", owners=args.owner)
    if args.json:
        print_json(status)
    else:
        _show_status(status)
    return OK


def _show_status(status: "RestoreStatus") -> None:
    def listed(counts: dict[str, int]) -> str:
        return printable(", ".join(f"{count} of {owner}" for owner, count in sorted(counts.items())))

    if replicas := [f"{count} {state}" for state, count in status["Replicas"].items() if count]:
        print(f"Replicas: {', '.join(replicas)}.")
    if status["WithoutCredential"]:
        print(f"Jobs that are held until their owners delegate: {listed(status['WithoutCredential'])}.")
    if status["Held"]:
        print(f"Jobs that are held until `dirac-wms db resume`: {listed(status['Held'])}.")
    else:
        print("No job waits for `dirac-wms db resume`.")
    if status["Deletions"] != "on":
        until = "in a trial" if status["Deletions"] == "never" else "until `dirac-wms db resume`"
        print(f"No file is deleted {until}.")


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
        "back and compared. Then start the server with the new database_url: running jobs\n"
        "carry on. The old databases are refused from then on.",
        examples=[
            "dirac-wms db copy --state state --to-config new-server.yaml",
            "dirac-wms db copy --state state --to mysql://wms@db/jobs",
        ],
    )
    line.add_argument("--to", default="", metavar="URL", help="the new Job DB")
    line.add_argument(
        "--provenance-to", default="", metavar="URL", help="the new Provenance DB (default: beside that)"
    )
    line.add_argument(
        "--to-config",
        type=Path,
        metavar="FILE",
        help="take both from these settings, so `ps` shows no password",
    )
    args, server = _parse(line)
    from dirac_wms.db.backup.kinds import JOB_DB, KINDS, PROVENANCE_DB
    from dirac_wms.server.databases import database_urls
    from dirac_wms.server.main import load_settings
    from dirac_wms.server.upkeep.moving import copy
    from dirac_wms.services.common.settings import ServerSettings

    new = load_settings(args.to_config, ())
    job_db, archive = args.to or new.database_url, args.provenance_to or new.provenance_url
    if not job_db and not archive:
        raise BadInput("there is no target: give --to, or --to-config with a database_url")
    urls = database_urls(server.state, ServerSettings(database_url=job_db, provenance_url=archive))
    if not job_db:
        del urls[JOB_DB]
    elif not archive and not args.to_config and server.settings.provenance_url:
        del urls[PROVENANCE_DB]
    rows = copy(server, urls)
    for kind in set(KINDS).difference(urls):
        warn(f"the {kind.title} had no target, and stays where it is")
    if args.json:
        print_json({"Rows": rows})
    else:
        print(f"Copied and verified {_rows(rows)}")
    return OK


def _parse(line: CommandLine) -> tuple[argparse.Namespace, "Installation"]:
    args = _add_options(line)
    return args, _server(args)


def _add_options(line: CommandLine) -> argparse.Namespace:
    """Those by which `serve` finds its databases."""
    line.add_argument("--state", required=True, type=Path, metavar="DIR", help="the server's state folder")
    line.add_argument("--db", metavar="URL", help="its Job DB, as for `serve`")
    line.add_settings()
    line.add_json()
    args = line.parse()
    if args.db:
        args.set.append(f"database_url={args.db}")
    return args


def _server(args: argparse.Namespace, settings: "ServerSettings | None" = None) -> "Installation":
    from dirac_wms.server.main import load_settings
    from dirac_wms.server.saved_settings import restored_config
    from dirac_wms.server.upkeep.installation import Installation

    state = args.state.absolute()
    return Installation(state, settings or load_settings(args.config or restored_config(state), args.set))


def _rows(counts: dict[str, int]) -> str:
    return " and ".join(f"{plural(rows, 'row')} of the {title}" for title, rows in counts.items())
