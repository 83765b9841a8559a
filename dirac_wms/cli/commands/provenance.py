"""Where files came from, and running their jobs again."""

import sys
import time
from typing import Any

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.commands.daemons import private_files
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.text import complain, note, print_json, printable, warn
from dirac_wms.cli.display.trace import trace_lines
from dirac_wms.cli.exit_codes import JOB_FAILED, OK
from dirac_wms.cli.values import count, duration_seconds, one_id
from dirac_wms.client import Client
from dirac_wms.client import provenance as calls
from dirac_wms.core.errors import NotPermitted
from dirac_wms.core.states import State


def provenance(line: CommandLine) -> int:
    line.explain(
        "Through live and archived jobs, also for a file that has been removed. Of\n"
        "another user's jobs it shows only the owner and the inputs that you can read.",
        examples=[
            "dirac-wms provenance /atlas/run7/sum.root --jdl",
            "dirac-wms provenance /d/sum --prov > sum.json",
        ],
    )
    line.add_argument("name", metavar="LFN", help="a logical name")
    line.add_argument("--depth", type=count, default=0, metavar="N", help="go back at most N jobs")
    line.add_argument("--jdl", action="store_true", help="also print the jobs' JDL")
    line.add_argument("--prov", action="store_true", help="print it as W3C PROV-JSON")
    line.add_json()
    args = line.parse()
    if args.json and args.prov:
        line.error("give --json or --prov, not both")
    with connect() as client:
        traced, url = (
            calls.trace(client.session, args.name, args.depth),
            client.session.connection.endpoint.url,
        )
    if args.json or args.prov:
        print_json(calls.prov_json(traced, url) if args.prov else traced)
    else:
        for text in trace_lines(traced):
            print(printable(text))
        for jdl in traced["JDLs"] if args.jdl else ():
            version = f", version {jdl['Version']}" if "Version" in jdl else ""
            print(
                f"\nThe JDL of job {jdl['JobID']}{version}:",
                printable(jdl["JDL"].strip(), keep="\n\t"),
                sep="\n",
            )
    if not traced["Complete"] and not args.depth:
        warn("the trace is too large, and stops early: trace the inputs that it names for the rest")
    return OK


def replay(line: CommandLine) -> int:
    line.explain(
        "Fetches the same inputs into DIR/ID.ATTEMPT, checks their checksums, and runs\n"
        "the same command with the same environment, as you and with no limits. Then it\n"
        "says whether the results are the same. It exits with 1 if the payload fails.\n"
        "Another owner's job is confined, as on a worker.",
        examples=["dirac-wms replay 11", "dirac-wms replay 11 --attempt 2 --prepare"],
    )
    line.add_argument("id", type=one_id, metavar="ID", help="a job or a subjob")
    line.add_argument("--attempt", type=count, default=0, metavar="N", help="default: the last that started")
    line.add_argument(
        "-D", "--dir", default=".", help="work in DIR/ID.ATTEMPT (default: under the current folder)"
    )
    line.add_argument("--prepare", action="store_true", help="only fetch the inputs, and print the command")
    line.add_argument("--trust", action="store_true", help="run another owner's job with all your rights")
    _add_allow_changed(line)
    line.add_json()
    args = line.parse()
    from dirac_wms.cli.replay import Replay, confinement_for

    with connect() as client:
        plan = client.session.call(
            "getReplay", id=args.id, attempt=args.attempt, allowChanged=args.allow_changed
        )
        for name in plan["Changed"]:
            warn(f"the input {name} is not what the job read")
        if places := plan["Assignment"].get("places"):
            warn(
                f"the job worked in place on {places['file_system']}. This runs in a new folder, without its "
                "WorkingDirectory and stream paths, but can still change any file that it names in full"
            )
        confinement = None
        if not args.trust and plan["Owner"] != client.session.call("whoAmI")["owner"]:
            if args.prepare:
                raise NotPermitted(
                    f"the job is {plan['Owner']}'s, and its command would have all your rights: add --trust"
                )
            confinement = confinement_for(plan["Owner"], [*private_files(), *plan["PrivatePaths"]])
        again = Replay(plan, args.dir, confinement)
        command = again.prepare(client.session)
    result = {"JobID": args.id, "Attempt": plan["Assignment"]["attempt"], "Folder": again.folder}
    result["Command"] = again.shell_line(command)
    if args.prepare:
        print_json(result) if args.json else print(result["Command"])
        return OK
    note(f"Replaying attempt {result['Attempt']} of job {args.id} in {again.folder}")
    code = again.run(command, _echo)
    result |= {"ExitCode": code, "RecordedExitCode": plan["ExitCode"], "Files": again.compare()}
    print_json(result) if args.json else _show_replay(result)
    return JOB_FAILED if code else OK


def _echo(data: bytes) -> None:
    sys.stderr.write(printable(data.decode(errors="replace"), keep="\n\t"))
    sys.stderr.flush()


def _show_replay(result: dict[str, Any]) -> None:
    code, recorded = result["ExitCode"], result["RecordedExitCode"]
    before = (
        "as before"
        if code == recorded
        else f"and the attempt's was {'never reported' if recorded is None else recorded}"
    )
    print(f"The exit code is {code}, {before}")
    for file in result["Files"]:
        print(printable(f"{file['Name']} {_verdict(file['Recorded'], file['Now'])}"))


def _verdict(recorded: str, now: str | None) -> str:
    if now is None:
        return "was not made"
    return (
        "has the same checksum as before"
        if now == recorded
        else f"DIFFERS: its checksum was {recorded} and is now {now}"
    )


def _add_allow_changed(line: CommandLine) -> None:
    line.add_argument(
        "--allow-changed", action="store_true", help="take an input that has changed since as it is now"
    )


def remake(line: CommandLine) -> int:
    line.explain(
        "Submits a job that repeats the attempt which made it, after one for each input\n"
        "that is missing too. It waits for them, says whether each checksum is the same\n"
        "as before, and exits with 1 if one differs or a job fails. A file that isn't lost\n"
        "is left alone.",
        examples=["dirac-wms remake /atlas/run7/sum.root", "dirac-wms remake /d/a /d/b --dry-run"],
    )
    line.add_argument("names", nargs="+", metavar="LFN", help="a lost or removed file")
    line.add_argument("--dry-run", action="store_true", help="only say which jobs it would take")
    line.add_argument("--no-wait", action="store_true", help="return once the jobs are submitted")
    line.add_argument(
        "--timeout", type=duration_seconds, metavar="SECONDS", help="stop waiting after this long"
    )
    _add_allow_changed(line)
    line.add_json()
    args = line.parse()
    waits, code = not (args.dry_run or args.no_wait), OK
    with connect() as client:
        plan = calls.remake(client.session, args.names, args.allow_changed, args.dry_run)
        tell = note if args.json or waits else lambda text: print(printable(text))
        for name in plan["Intact"]:
            tell(f"{name} is not lost: it has a replica with the right checksum")
        for job in plan["Jobs"]:
            who = f"Job {job['JobID']} repeats" if job["JobID"] else "A job would repeat"
            what = ", ".join(file["Name"] for file in job["Files"]) or "its output sandbox and logs"
            tell(f"{who} attempt {job['Repeats']['Attempt']} of job {job['Repeats']['JobID']}, for {what}")
        if waits and plan["Jobs"]:
            code = _await_remake(client, plan["Jobs"], args.timeout)
    if args.json:
        print_json(plan)
    elif waits:
        for file in (file for job in plan["Jobs"] for file in job["Files"]):
            print(printable(f"{file['Name']} {_verdict(file['SHA256'], file['NewSHA256'])}"))
    return code


def _await_remake(client: Client, jobs: list[dict[str, Any]], timeout_seconds: float | None) -> int:
    """Adds each job's `Status`, and each file's `NewSHA256`."""
    started, ids = time.monotonic(), [job["JobID"] for job in jobs]
    # One owner's jobs fail together. Another's would wait for ever for a file that a failed job owes it.
    for some in [ids] if len({job["Owner"] for job in jobs}) == 1 else [[job_id] for job_id in ids]:
        left = None if timeout_seconds is None else max(0, started + timeout_seconds - time.monotonic())
        if any(record["Status"] != State.OUTPUTREADY for record in client.wait(some, timeout_seconds=left)):
            break
    records = {record["JobID"]: record for record in client.status(ids)}
    for job in jobs:
        record = records[job["JobID"]]
        job["Status"] = record["Status"]
        if job["Status"] != State.OUTPUTREADY:
            complain(f"job {job['JobID']} is {job['Status']}: {record['MinorStatus']}")
        for file in job["Files"]:
            is_made = job["Status"] == State.OUTPUTREADY
            file["NewSHA256"] = next(client.list_data(file["Name"]))["SHA256"] if is_made else None
    is_same = all(file["NewSHA256"] == file["SHA256"] for job in jobs for file in job["Files"])
    return OK if is_same and all(job["Status"] == State.OUTPUTREADY for job in jobs) else JOB_FAILED
