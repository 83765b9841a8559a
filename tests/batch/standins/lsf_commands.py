"""LSF's commands.

Quirks: parse_script (LSB_BSUB_PARSE_SCRIPT=Y), per_task (RESOURCE_RESERVE_PER_TASK=Y), pend_reason (of every
job that waits) and threshold (the user has MAX_PEND_JOBS).
"""

import os
import re
import shlex
import signal
import sys
import time

from queue_server import BANNER, QUEUES, USER, Refusal, complain, leading_directives, parse_options, read

_VALUES = {
    "-n": r"[1-9]\d*",
    "-W": r"(\d+:)?\d+",
    "-M": r"\d+([KMGT]B?)?",
    "-gpu": r"num=[1-9]\d*(/host|/task)?(:\w+=\w+)*",
    "-J": r"[^\[\]]+",
}
_VALUED = {*_VALUES, "-R", "-q", "-P", "-o", "-e", "-cwd", "-env", "-L", "-G", "-app"}
_FLAGS = {"-x", "-r", "-rn"}
_TERM = r"(bigmem|fast|slow|(model|type)==\w+)"
_SECTION = rf"(select\[{_TERM}( *&& *{_TERM})*\]|span\[(hosts=1|ptile=\d+)\]|rusage\[mem=\d+([KMGT]B?)?\])"
_SIMPLE = rf"{_SECTION}( {_SECTION})*"
_COMPOUND = rf"\d+\*\{{{_SIMPLE}\}}( \+ \d+\*\{{{_SIMPLE}\}})*"
_REASONS = {
    "cancelled": "TERM_OWNER: job killed by owner",
    "walltime": "TERM_RUNLIMIT: job killed after reaching LSF run time limit",
}

_LIMITS = {
    "main": " RUNLIMIT                \n 2880.0 min\n",
    "short": (
        "DEFAULT LIMITS:\n RUNLIMIT                \n 30.0 min of node1\n\nMAXIMUM LIMITS:\n"
        " CPULIMIT                 RUNLIMIT                \n 480.0 min of node1       120.0 min of node1\n\n"
        " TASKLIMIT\n 1 2 4\n\n CORELIMIT MEMLIMIT\n      0 M      12 G \n"
    ),
    "long": "",
}
# State, slots, memory and GPUs.
_HOSTS = {
    "head": ("closed_Full", 0, "1.9T", 0),
    "node1": ("ok", 8, "16G", 0),
    "node2": ("closed_Full", 8, "31.5G", 2),
    "node3": ("unavail", 12, "-", 0),
}
_GROUPS = {"small": ("node1", "node2")}


def _connect(server):
    if server.quirk("down") is not None:
        raise Refusal("LSF is down. Please wait ...", 255)


def _refused(message):
    return Refusal(f"{message}. Job not submitted.", 255)


def _parse(words):
    return parse_options(words, _VALUED, _FLAGS, lambda option: _refused(f"bsub: illegal option -- {option}"))


def _check_requirements(requirements, slots):
    for requirement in requirements:
        if re.fullmatch(_COMPOUND, requirement):
            if len(requirements) > 1:
                raise _refused("Multiple -R options are not supported with compound resource requirements")
            if slots not in (None, str(sum(map(int, re.findall(r"(\d+)\*\{", requirement))))):
                raise _refused("The number of slots does not match the compound resource requirement")
        elif not re.fullmatch(_SIMPLE, requirement):
            raise _refused("Bad resource requirement syntax")


def bsub(server, arguments):
    given, command = _parse(arguments)
    script = read(command[0]) if command else sys.stdin.read()
    pairs = []
    if not command or server.quirk("parse_script") is not None:
        for line in leading_directives(script, "#BSUB"):
            found, rest = _parse(shlex.split(line))
            if rest:
                raise _refused(f"{rest[0]}: Bad argument in a #BSUB line")
            pairs += found
    pairs += given
    options = dict(reversed(pairs)) | dict(given)  # of two directives, the first counts
    for option, pattern in _VALUES.items():
        if option in options and not re.fullmatch(pattern, options[option]):
            raise _refused(f"{options[option]}: Bad argument for option {option}")
    requirements = [value for option, value in pairs if option == "-R"]
    _check_requirements(requirements, options.get("-n"))
    _connect(server)
    if options.get("-q", "main") not in QUEUES:
        raise _refused(f"{options['-q']}: No such queue")
    if server.quirk("threshold") is not None:
        while os.environ.get("LSB_NTRIES") != "1":
            complain(f"User <{USER}>: Pending job threshold reached. Retrying in 60 seconds...")
            time.sleep(60)
        raise _refused(f"User <{USER}>: Pending job threshold reached")
    named = {name.strip() for name in options.get("-env", "all").split(",")}
    exported = {name: value for name, value in os.environ.items() if named & {"all", name}}
    output = options.get("-o", os.devnull)
    clock = reversed(options.get("-W", "0").split(":"))
    job = server.submit(
        script,
        lambda number: exported | {"LSB_JOBID": str(number), "LSB_QUEUE": options.get("-q", "main")},
        name=options.get("-J", "#!/bin/sh;"),
        options=options,
        requirements=requirements,
        seconds=sum(int(part) * 60 ** (place + 1) for place, part in enumerate(clock)),
        output=output,
        error=options.get("-e", output),
        folder=options.get("-cwd", os.getcwd()),
        signals=[signal.SIGINT, signal.SIGTERM],
    )
    if server.quirk("banner") is not None:
        print(f"{BANNER}Job <17> is ahead of yours")
    queue = f"queue <{options['-q']}>" if "-q" in options else "default queue <main>"
    print(f"Job <{job['number']}> is submitted to {queue}.")


def _fields(server, job):
    ended = "EXIT" if job["status"] or job["cause"] else "DONE"
    status = job["status"] or 0
    return {
        "jobid": job["number"],
        "stat": server.quirk("state") or {"queued": "PEND", "running": "RUN", "ended": ended}[job["phase"]],
        "exit_code": status if status >= 0 else 128 - status,
        "exit_reason": _REASONS.get(job["cause"]),
        "job_name": job["name"],
        "queue": job["options"].get("-q", "main"),
        "pend_reason": job["phase"] == "queued"
        and (server.quirk("pend_reason") or "Job slot limit reached;"),
    }


def bjobs(server, arguments):
    pairs, wanted = parse_options(
        arguments,
        {"-o", "-q", "-u"},
        {"-a", "-noheader"},
        lambda option: Refusal(f"bjobs: illegal option -- {option}", 255),
    )
    options = dict(pairs)
    names = shlex.split(options.get("-o", "jobid stat job_name"))
    delimiter = names.pop().removeprefix("delimiter=") if names[-1].startswith("delimiter=") else " "
    _connect(server)
    if options.get("-q", "main") not in QUEUES:
        raise Refusal(f"{options['-q']}: No such queue", 255)
    jobs = {
        number: job
        for number, job in server.listed().items()
        if options.get("-u", USER) in ("all", job.get("owner", USER))
        and options.get("-q") in (None, job["options"].get("-q", "main"))
    }
    missing = [number for number in wanted if int(number) not in jobs]
    if wanted:
        shown = [jobs[int(number)] for number in wanted if number not in missing]
    elif not (shown := [job for job in jobs.values() if "-a" in options or job["phase"] != "ended"]):
        raise Refusal("No job found" if "-a" in options else "No unfinished job found", 255)
    if server.quirk("banner") is not None:
        print(BANNER, end="")
    if shown and "-noheader" not in options:
        print(delimiter.join(names).upper())
    for job in shown:
        fields = _fields(server, job)
        print(delimiter.join(str(fields[name] or "-") for name in names))
    for number in missing:
        complain(f"Job <{number}> is not found")
    return 255 if missing else 0


def bhosts(server, arguments):
    _connect(server)
    print("HOST_NAME          STATUS          JL/U    MAX  NJOBS    RUN  SSUSP  USUSP    RSV")
    wanted = [host for word in arguments if word[0] != "-" for host in _GROUPS.get(word, [word])]
    for name in wanted or _HOSTS:
        if name not in _HOSTS:
            raise Refusal(f"{name}: Bad host name, host group name or cluster name", 255)
        print(f"{name:18} {_HOSTS[name][0]:15} - {_HOSTS[name][1]:8}      0      0      0      0      0")


def lshosts(server, arguments):
    if "-gpu" in arguments:
        print("HOST_NAME   gpu_id       gpu_model   gpu_driver   gpu_factor      numa_id")
        for name, (*_, gpus) in _HOSTS.items():
            for gpu in range(gpus):
                print(
                    f"{'' if gpu else name:12} {gpu:5} TeslaV100_PCIE_       396.37          7.0            0"
                )
        return
    print("HOST_NAME      type    model  cpuf ncpus maxmem maxswp server RESOURCES")
    for name, (_, _, memory, _) in _HOSTS.items():
        print(
            f"{name:12} X86_64 Intel_E5  12.5 {'-' if memory == '-' else 64:>5} {memory:>6}      -    Yes ()"
        )


def bqueues(server, arguments):
    _connect(server)
    for queue in [word for word in arguments if word != "-l"] or QUEUES:
        if queue not in QUEUES:
            raise Refusal(f"{queue}: No such queue", 255)
        default = "  This is the default queue." if queue == "main" else ""
        print(f"\nQUEUE: {queue}\n  -- No description provided.{default}\n\nPARAMETERS/STATISTICS")
        print("PRIO NICE STATUS          MAX JL/U JL/P JL/H NJOBS  PEND   RUN SSUSP USUSP  RSV")
        print(" 30    0  Open:Active       -    -    -    -     0     0     0     0     0    0\n")
        print(f"{_LIMITS[queue]}\nSCHEDULING PARAMETERS\n\nUSERS: all")
        print(f"HOSTS:  {'small/+2 ' if queue == 'short' else 'all '}")


def bparams(server, arguments):
    _connect(server)
    print("lsb.params configuration at Tue Apr  9 15:01:47 2024\n\tDEFAULT_QUEUE = main")
    print(f"\tRESOURCE_RESERVE_PER_TASK = {'N' if server.quirk('per_task') is None else 'Y'}")


def bkill(server, arguments):
    _connect(server)
    jobs, status = server.jobs(), 0
    for number in arguments:
        # 0 means all of the user's jobs.
        for job in list(jobs.values()) if number == "0" else [jobs.get(int(number))]:
            if job and job["phase"] != "ended":
                server.cancel(job["number"])
                print(f"Job <{job['number']}> is being terminated")
            else:
                complain(f"Job <{number}>: {'Job has already finished' if job else 'No matching job found'}")
                status = 255
    return status
