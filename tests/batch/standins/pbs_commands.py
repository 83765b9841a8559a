"""PBS Pro's qsub, qstat and qdel. Quirk `history` is the server's job_history_enable."""

import time

import pbs_family as family
from queue_server import USER, Refusal, complain, parse_options

_CHUNK = {
    "ncpus": r"\d+",
    "mpiprocs": r"\d+",
    "ngpus": r"\d+",
    "mem": family.SIZE,
    "host": r"[\w.-]+",
    "model": r"\w+",
    **dict.fromkeys(("bigmem", "fast", "slow"), "true|false"),
}
_PLACE = "(free|pack|scatter|vscatter|excl|exclhost|shared)"
_JOB_WIDE = {"select": ".+", "place": f"{_PLACE}(:{_PLACE})?", "walltime": family.TIME, "cput": family.TIME}


def _check_resources(resources):
    if "select" in resources and (mixed := sorted(resources.keys() & {"nodes", *_CHUNK})):
        raise Refusal(f'qsub: "-lresource=" cannot be used with "select" or "place", resource is: {mixed[0]}')
    family.check(resources, _JOB_WIDE | _CHUNK)
    for chunk in resources.get("select", "1").split("+"):
        parts = chunk.split(":")
        family.check(dict(part.partition("=")[::2] for part in parts[parts[0].isdigit() :]), _CHUNK)


def qsub(server, arguments):
    family.submit(server, arguments, {"-P"}, _check_resources)


def _state(server, job):
    if job["phase"] == "ended" and server.quirk("moved") is not None:
        return "M"
    return server.quirk("state") or {"queued": "Q", "running": "R", "ended": "F"}[job["phase"]]


def _attributes(server, job):
    values = family.attributes(server, job, _state(server, job))
    if job["status"] is not None:
        status = job["status"] if job["status"] >= 0 else 256 - job["status"]
        values["Exit_status"] = -29 if job["cause"] == "walltime" else status
    if job["phase"] == "ended":
        ending = "terminated" if job["cause"] else "failed" if job["status"] else "finished"
        values["comment"] = f"Job run at Tue Apr 09 at 15:01 on (node1:ncpus=1:mem=1048576kb) and {ending}"
    return values


def qstat(server, arguments):
    pairs, wanted = parse_options(
        arguments, {"-F", "-u"}, {"-f", "-x", "-Q", "-B"}, lambda _: Refusal("usage: qstat [-f] [-x]", 2)
    )
    options = dict(pairs)
    family.connect(server, "qstat")
    if options.keys() & {"-Q", "-B"}:
        return family.print_status(server, options)
    history = server.quirk("history") is not None
    if "-x" in options and not history:
        raise Refusal("qstat: PBS is not configured to maintain job history", 0)
    jobs = {number: job for number, job in server.listed().items() if history or job["phase"] != "ended"}
    shown, status = [], 0
    for identifier in wanted:
        job = jobs.get(family.number_of(identifier))
        if job is None:
            complain(f"qstat: Unknown Job Id {identifier}")
            status = 153
        elif job["phase"] == "ended" and "-x" not in options:
            complain(
                f"qstat: {identifier} Job has finished, use -x or -H to obtain historical job information"
            )
            status = 35
        else:
            shown.append(job)
    if not wanted:
        shown = [
            job
            for job in family.listable(server, jobs.values())
            if job["phase"] != "ended" or "-x" in options
        ]
    if "-u" in options or "-f" not in options:  # -u overrides -f
        owner = options.get("-u", USER)
        family.print_table([(job, _state(server, job)) for job in shown if job.get("owner", USER) == owner])
    elif options.get("-F") == "json":
        # Some releases don't escape what a job's variables hold.
        records = (
            f'"{job["number"]}.{family.SERVER}":{{"Variable_List":{{"PS1":"\\u@\\h"}}}}' for job in shown
        )
        print('{"Jobs":{' + ",".join(records) + "}}")
    else:
        for job in shown:
            family.print_full(job, _attributes(server, job))
    return status


def pbsnodes(server, arguments):
    def describe(cpus, used, gigabytes, gpus):
        available = {"mem": f"{gigabytes << 20}kb", "ncpus": cpus, "ngpus": gpus}
        values = {f"resources_available.{name}": value for name, value in available.items()}
        return values | {"resources_assigned.ncpus": used}

    family.print_nodes(server, describe)


def qdel(server, arguments):
    family.connect(server, "qdel")
    jobs, status = server.jobs(), 0
    for identifier in arguments:
        job = jobs.get(family.number_of(identifier))
        if job and job["phase"] != "ended":
            server.cancel(job["number"])
            # One that hadn't started is gone when qdel returns.
            while server.job(job["number"])["phase"] == "queued":
                time.sleep(0.01)
        elif job and server.quirk("history") is not None:
            complain(f"qdel: Job has finished {identifier}")
            status = 35
        else:
            complain(f"qdel: Unknown Job Id {identifier}")
            status = 153
    return status
