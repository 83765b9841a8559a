"""What was made from a file, and redoing it."""

from collections import defaultdict
from collections.abc import Iterator

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.text import complain, note, plural, print_json, printable, warn
from dirac_wms.cli.exit_codes import JOB_FAILED, OK
from dirac_wms.core.records import Derivation, DerivedJob, DerivedStage

_NAMES = "logical names, folders, or patterns in quotes, also of files that have been removed"
_CHANGES = {
    "replaced": "was replaced",
    "removed": "was removed",
    "deselected": "no longer matches its query",
    "restored": "is back",
}
_NAMED_REFUSALS = 10


def data_derived(line: CommandLine) -> int:
    line.explain(
        "Stage by stage, through merges and archived jobs. A job is stale if it was made from\n"
        "another version of a file than today's, or from one that has been withdrawn.",
        examples=[
            "dirac-wms data derived /atlas/raw/run7.root",
            "dirac-wms data derived '/atlas/raw/*' --stale",
        ],
    )
    line.add_argument("names", nargs="+", metavar="LFN", help=_NAMES)
    line.add_argument("--stale", action="store_true", help="list only the jobs that are stale")
    line.add_json()
    args = line.parse()
    with connect() as client:
        found = client.derived_data(args.names)
    if args.stale:
        found["Jobs"] = [job for job in found["Jobs"] if job["Stale"]]
        found["Stages"] = [stage for stage in found["Stages"] if stage["Stale"]]
    if args.json:
        print_json(found)
    elif found["Stages"]:
        _show(found, found["Stages"], found["Jobs"])
    else:
        note(f"Nothing {'is stale' if args.stale else 'has been made'} of {plural(found['Names'], 'file')}")
    return OK


def redo(line: CommandLine) -> int:
    line.explain(
        "Runs those of your jobs again that read another version of these files, and then\n"
        "their merges and all later stages. A file that has been removed, or that no longer\n"
        "matches InputDataQuery, is withdrawn: its subjob runs again without it. The old\n"
        "results are outdated at once. It doesn't wait for the jobs, and can be repeated.\n"
        "It exits with 1 if a stale job is left as it is.",
        examples=["dirac-wms redo /atlas/raw/run7.root", "dirac-wms redo '/atlas/raw/*' --dry-run"],
    )
    line.add_argument("names", nargs="+", metavar="LFN", help=_NAMES)
    line.add_argument("--dry-run", action="store_true", help="only say what would be redone")
    line.add_argument(
        "--withdraw", action="store_true", help="let a folder or a pattern withdraw removed files"
    )
    line.add_json()
    args = line.parse()
    with connect() as client:
        found = client.redo(args.names, dry_run=args.dry_run, withdraw=args.withdraw)
    stages = [stage for stage in found["Stages"] if stage["Redone"]]
    refused = [job for job in found["Jobs"] if job["Refusal"]]
    if args.json:
        print_json(found)
    elif stages:
        _show(found, stages, [job for job in found["Jobs"] if job["Redone"]])
        count = plural(sum(stage["Redone"] for stage in stages), "job")
        ids = " ".join(map(str, dict.fromkeys(stage["JobID"] for stage in stages)))
        print(
            f"Would redo {count}"
            if args.dry_run
            else f"Redoing {count}. To follow them: dirac-wms wait {ids}"
        )
    elif not refused:
        print("No result is stale")
    for job in refused[:_NAMED_REFUSALS]:
        complain(f"job {job['JobID']} is stale, and is left as it is: {job['Refusal']}")
    if len(refused) > _NAMED_REFUSALS:
        complain(
            f"so are {len(refused) - _NAMED_REFUSALS:,} more, which `dirac-wms data derived --stale` lists"
        )
    return JOB_FAILED if refused else OK


def _show(found: Derivation, stages: list[DerivedStage], jobs: list[DerivedJob]) -> None:
    members = defaultdict(list)
    for job in jobs:
        members[job["Stage"], job["ParentID"] or job["JobID"]].append(job)
    for stage in stages:
        where = ", archived" * stage["Archived"]
        counts = f"{plural(stage['Jobs'], 'job')}, {stage['Stale']:,} stale"
        print(
            printable(f"Stage {stage['Stage']}: job {stage['JobID']} of {stage['Owner']}{where} ({counts})")
        )
        for job in members[stage["Stage"], stage["JobID"]]:
            for text in _lines(job):
                print(printable(text))
    if not found["Complete"]:
        warn(f"only {len(found['Jobs']):,} jobs are listed, the stale ones first")


def _lines(job: DerivedJob) -> Iterator[str]:
    kind = "merge" if job["IsMerge"] else "subjob" if job["ParentID"] else "job"
    if job["Superseded"]:
        verdict = "superseded by a later result"
    elif changes := job["Changes"]:
        more = f", and {len(changes) - 1} more changed" * (len(changes) > 1)
        verdict = f"stale: {changes[0]['Name']} {_CHANGES[changes[0]['Change']]}{more}"
    elif job["Stale"]:
        verdict = "stale: made from a stale result"
    else:
        verdict = "current" if job["Status"] in (None, "Outputready") else str(job["Status"])
    yield f"  {kind} {job['JobID']}: {verdict}"
    yield from (f"    {name}" for name in job["Files"])
    if more_files := job["FileCount"] - len(job["Files"]):
        yield f"    and {more_files:,} more"
