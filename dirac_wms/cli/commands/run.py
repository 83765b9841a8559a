"""Runs jobs on this machine, from submission to output."""

import argparse
import contextlib
import hashlib
import itertools
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from dirac_wms import jdl
from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.commands.output import describe_folders
from dirac_wms.cli.commands.progress import show_outcome, verdict
from dirac_wms.cli.dead_ends import wait_unattended
from dirac_wms.cli.display.progress import Reporter
from dirac_wms.cli.display.text import note, plural, warn
from dirac_wms.cli.values import count
from dirac_wms.client import Client, JobRecord
from dirac_wms.client.local_process import private_server
from dirac_wms.client.transfer.local_files import set_aside
from dirac_wms.core.errors import BadInput, Conflict
from dirac_wms.core.spec import Needs
from dirac_wms.core.states import FINAL
from dirac_wms.jdl import names
from dirac_wms.pilot.host import node
from dirac_wms.wire.messages import Resources

# The private server never restarts, so there is no outage to wait out.
_PATIENCE_SECONDS = 2.0
_CATALOGUE_FOLDER = "catalogue"
_LINK_SECONDS = 24 * 3600


def run(line: CommandLine) -> int:
    line.explain(
        "It starts a private server and a local agent, submits, waits, fetches the output\n"
        "as `output` does, and stops. Placement (Site, CEName, Tags, Requirements and so\n"
        "on) is ignored. One job's OutputData can be another's InputData, and such files end\n"
        "up in DIR/catalogue/. It exits with 1 if a job failed, or can never start.",
        examples=["dirac-wms run job.jdl", "dirac-wms run scan.jdl --slots 8 -D results --state scan.state"],
    )
    line.add_argument("files", nargs="+", metavar="FILE", help="JDL files")
    line.add_argument("--slots", type=count, metavar="N", help="how many cores to use (default: all)")
    line.add_output_folder()
    line.add_argument(
        "--state", type=Path, metavar="DIR", help="keep the jobs here, so that the same command can resume"
    )
    line.add_argument(
        "--portal", action="store_true", help="print a link to the web portal, and keep it up until Ctrl-C"
    )
    line.add_jdl_options()
    line.add_json()
    args = line.parse()
    machine = node.resources(args.slots, None, None, None, tempfile.gettempdir())
    for path in args.files:
        if Path(path).is_fifo():
            raise BadInput(f"{path} is a pipe, and `run` reads a JDL twice: save it in a file")
        _check_runnable(path, jdl.load(path, args.dialect, args.arg), machine)
    _check_folder(Path(args.dir))
    reporter = Reporter(attended=False)
    with (
        private_server(args.state, machine["cores"]) as login,
        Client.from_login(login, listener=reporter, patience_seconds=_PATIENCE_SECONDS) as client,
    ):
        with reporter:
            ids = _submit(client, args)
            # Only the jobs of this run can bring files, and a campaign that is closing waits for those.
            if still_open := [job["JobID"] for job in client.status(ids) if job.get("Open")]:
                client.close_campaign(still_open)
            if args.portal:
                note(f"Watch it in the portal: {_link(client, ids)}")
                jobs, dead_ends = _wait_attended(client, ids), list[str]()
            else:
                jobs, dead_ends = wait_unattended(client, ids)
            remarks = _fetch(client, jobs, args, reporter) + dead_ends
        _report(jobs, remarks, args.json)
        if args.portal:
            _linger(client, ids)
            # They may have been repaired there.
            jobs, fetched = client.status(ids), jobs
            if jobs != fetched and all(job["Status"] in FINAL for job in jobs):
                for remark in _fetch(client, jobs, args, reporter):
                    note(remark)
    return verdict(jobs)


def _report(jobs: list[JobRecord], remarks: list[str], as_json: bool) -> None:
    show_outcome(jobs, as_json)
    sys.stdout.flush()
    for remark in remarks:
        note(remark)


def _link(client: Client, ids: list[int]) -> str:
    link: str = client.session.call("createPortalLink", lifetimeSeconds=_LINK_SECONDS)
    page = f"/jobs/{ids[0]}" if len(ids) == 1 else "/jobs"
    return link.replace("#", f"?next={page}#")


def _wait_attended(client: Client, ids: list[int]) -> list[JobRecord]:
    """Somebody can release a held job or bring a missing file, so nothing is a dead end."""
    for _ in client.watch(ids):
        pass
    return client.status(ids)


def _linger(client: Client, ids: list[int]) -> None:
    with contextlib.suppress(KeyboardInterrupt):
        note(f"The portal stays up until you press Ctrl-C: {_link(client, ids)}")
        while True:
            time.sleep(_PATIENCE_SECONDS)
            client.whoami()  # which raises if the server has gone


def _check_runnable(path: str, description: jdl.Description, machine: Resources) -> None:
    """A job that can't fit would otherwise wait for ever."""
    if description.needs_args:
        return
    description.require_no_refusal()
    placed = bool(description.attributes(0).get("OutputSE"))
    previous = None
    merge = [part.merge_needs() for part in description.parts if part.merge]
    # A split by files has no count until the catalogue gives one.
    for needs in itertools.chain(map(description.needs, range(description.count or 1)), merge):
        if needs is previous:
            continue
        previous = needs
        placed = placed or _has_placement(needs)
        for wanted, available, what in (
            (needs.cores, machine["cores"], "cores"),
            (needs.memory_mb, machine["memory_mb"], "MB of memory"),
            (needs.disk_mb, machine["disk_mb"], "MB of scratch space"),
            (needs.gpus, machine["gpus"], "GPUs"),
        ):
            if wanted > available:
                hint = "; --slots changes that" if what == "cores" else ""
                raise BadInput(f"{path}: a job needs {wanted} {what}, and this run has {available}{hint}")
    if placed:
        warn(f"{path}: `run` ignores placement (Site, CEName, Tags, Requirements, OutputSE and so on)")


def _has_placement(needs: Needs) -> bool:
    return any(getattr(needs, names.NEEDS[name]) for name in names.PLACEMENT)


def _check_folder(folder: Path) -> None:
    """Found after the jobs have run, this would cost their output."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise BadInput(f"the output can't go to {folder}: {nearest} is not a folder that you can write in")


def _submit(client: Client, args: argparse.Namespace) -> list[int]:
    """The same command makes the same request, so a resumed run finds its jobs."""
    command = json.dumps([[os.path.abspath(path) for path in args.files], args.arg, args.dialect])
    request_id = f"run-{hashlib.sha256(command.encode()).hexdigest()[:16]}"
    try:
        jobs = client.submit_many(args.files, request_id=request_id, args=args.arg, dialect=args.dialect)
        return [job["JobID"] for job in jobs]
    except Conflict as error:
        if error.code != Conflict.code or "name" in error.details:
            raise
        raise Conflict(
            f"the JDL or its input has changed since the run in {args.state} began: use a new --state"
        ) from None


def _fetch(client: Client, jobs: list[JobRecord], args: argparse.Namespace, reporter: Reporter) -> list[str]:
    if not args.state:
        # Every such run counts from 1, and its subjobs must not land among another run's.
        for folder in (Path(args.dir, str(job["JobID"])) for job in jobs if "Subjobs" in job):
            if os.path.lexists(folder):
                set_aside(folder, reporter)
    ids = [job["JobID"] for job in jobs]
    remarks = describe_folders(client.output(ids, args.dir))
    catalogue = Path(args.dir, _CATALOGUE_FOLDER)
    if files := client.output_data(ids, catalogue):
        remarks.append(f"The OutputData, {plural(len(files), 'file')}, is in {catalogue}/")
    return remarks
