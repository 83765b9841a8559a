"""Torque's qsub, qstat and qdel. Ended jobs stay in state C unless the quirk `forget` is on."""

import pbs_family as family
from queue_server import USER, Refusal, complain, parse_options

_GROUP = r"\d+(:(ppn=\d+|gpus=\d+|bigmem|fast|slow))*"
_RESOURCES = {
    "nodes": rf"{_GROUP}(\+{_GROUP})*",
    "walltime": family.TIME,
    "cput": family.TIME,
    **dict.fromkeys(("mem", "pmem", "vmem", "file"), family.SIZE),
}
# Torque prints a value's line breaks as they are.
_HINT = "Post job file processing error\n\nUnable to copy file\n*** error from copy\njob_state = R\n*** end"


def qsub(server, arguments):
    family.submit(server, arguments, {"-d", "-w"}, lambda resources: family.check(resources, _RESOURCES))


def _state(server, job):
    return server.quirk("state") or {"queued": "Q", "running": "R", "ended": "C"}[job["phase"]]


def _attributes(server, job):
    values = family.attributes(server, job, _state(server, job))
    if job["status"] is not None:
        status = job["status"] if job["status"] >= 0 else 256 - job["status"]
        values |= {"sched_hint": _HINT, "exit_status": -11 if job["cause"] == "walltime" else status}
    return values


def qstat(server, arguments):
    pairs, wanted = parse_options(
        arguments, {"-u"}, {"-f", "-x", "-Q", "-B"}, lambda _: Refusal("usage: qstat [-f]", 2)
    )
    options = dict(pairs)
    family.connect(server, "qstat")
    if options.keys() & {"-Q", "-B"}:
        return family.print_status(server, options)
    jobs = server.listed()
    shown, status = [] if wanted else family.listable(server, jobs.values()), 0
    for identifier in wanted:
        if job := jobs.get(family.number_of(identifier)):
            shown.append(job)
        else:
            complain(f"qstat: Unknown Job Id Error {identifier}")
            status = 153
    if "-x" in options:  # XML here, where PBS Pro gives history
        print(*(f"<Data><Job><Job_Id>{job['number']}</Job_Id></Job></Data>" for job in shown), sep="", end="")
    elif "-u" in options or "-f" not in options:
        owner = options.get("-u", USER)
        family.print_table([(job, _state(server, job)) for job in shown if job.get("owner", USER) == owner])
    else:
        for job in shown:
            family.print_full(job, _attributes(server, job))
    return status


def pbsnodes(server, arguments):
    def describe(cpus, used, gigabytes, gpus):
        jobs = {"jobs": f"0/7.{family.SERVER},1-{used - 1}/8.{family.SERVER}"} if used else {}
        status = f"ncpus=64,physmem={gigabytes << 20}kb,state=free"
        return {"np": cpus, **jobs, "status": status, **({"gpus": gpus} if gpus else {})}

    family.print_nodes(server, describe)


def qdel(server, arguments):
    family.connect(server, "qdel")
    jobs, status = server.jobs(), 0
    for identifier in arguments:
        job = jobs.get(family.number_of(identifier))
        if job is None:
            complain(f"qdel: nonexistent job id: {identifier}")
            status = 153
        elif job["phase"] == "ended":
            complain(
                f"qdel: Request invalid for state of job MSG=invalid state for job - COMPLETE {identifier}"
            )
            status = 170
        else:
            server.cancel(job["number"])
    return status
