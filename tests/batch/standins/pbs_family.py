"""What the stand-ins of PBS Pro and Torque share.

Quirks: strangers (their jobs in `main`, such as `Held:990`), busy (no CPU is idle), comment (on a job that
waits) and moved (every job is at another server).
"""

import os
import re
import shlex
import sys

from queue_server import BANNER, USER, Refusal, leading_directives, parse_options, read

SERVER = "head-node-01.cluster.example.org"
SIZE = r"\d+([kmgt]?[bw])?"
TIME = r"(\d+:){0,2}\d+"
_SERVER_HOURS = 200
_QUEUES = {
    "main": {"resources_max.walltime": "48:00:00"},
    "short": {"resources_max.walltime": "02:00:00", "resources_max.ncpus": "4", "resources_max.ngpus": "0"},
    "long": {},
    "route": {"queue_type": "Route", "route_destinations": "short,main"},
}
_VALUES = {"-r": "[yn]", "-m": "n|[abe]+", "-j": "oe|eo|n", "-p": r"-?\d+", "-N": r"[A-Za-z][\w.+-]{0,235}"}
_VALUED = {*_VALUES, "-A", "-e", "-l", "-M", "-o", "-q", "-S", "-v", "-W"}


def connect(server, command):
    if server.quirk("down") is not None:
        raise Refusal(f"Connection refused\n{command}: cannot connect to server {SERVER} (errno=111)", 255)


def usage(option):
    return Refusal(f"qsub: invalid option -- '{option}'\nusage: qsub [-a date_time] [-A account_string]", 2)


def submit(server, arguments, own_options, check_resources):
    valued, flags = _VALUED | own_options, {"-V", "-h"}
    given, operands = parse_options(arguments, valued, flags, usage)
    script = read(operands[0]) if operands else sys.stdin.read()
    pairs = []
    for line in leading_directives(script, "#PBS"):
        found, rest = parse_options(shlex.split(line), valued, flags, usage)
        if rest:
            raise Refusal(f"qsub: directive error: {line}")
        pairs += found
    pairs += given
    options = dict(pairs)
    for option, pattern in _VALUES.items():
        if option in options and not re.fullmatch(pattern, options[option]):
            raise Refusal(f"qsub: illegal {option} value", 2)
    items = [item for option, value in pairs if option == "-l" for item in value.split(",")]
    resources = dict(item.partition("=")[::2] for item in items)
    connect(server, "qsub")
    check_resources(resources)
    if options.get("-q", "main") not in _QUEUES:
        raise Refusal("qsub: Unknown queue", 170)
    seconds = _seconds(resources.get("walltime", "0"))
    ways = _QUEUES[queue := options.get("-q", "main")].get("route_destinations", queue).split(",")
    limits = {way: _QUEUES[way].get("resources_max.walltime", f"{_SERVER_HOURS}:00:00") for way in ways}
    if not (fitting := [way for way in ways if seconds <= _seconds(limits[way])]):
        raise Refusal("qsub: Job violates queue and/or server resource limits", 188)
    options["-q"] = fitting[0]
    name = options.get("-N", "STDIN")
    # A colon in a path would end a host's name.
    if any(":" in options.get(option, "") for option in ("-o", "-e")):
        raise Refusal("qsub: illegal -o value", 2)
    output, error = (os.path.abspath(options.get(f"-{s}", f"{name}.{s}")) for s in "oe")
    exported = dict(os.environ) if "-V" in options else {}
    job = server.submit(
        script,
        lambda number: exported | {"PBS_JOBID": f"{number}.{SERVER}", "PBS_O_WORKDIR": os.getcwd()},
        name=name,
        options=options,
        resources=resources,
        seconds=seconds,
        output=output,
        error=output if options.get("-j") == "oe" else error,
        folder=options.get("-d", server.folder),
    )
    if server.quirk("banner") is not None:
        print(BANNER + "17", end=" jobs are ahead of yours\n")
    print(job["number"] if server.quirk("short_id") is not None else f"{job['number']}.{SERVER}")


def _seconds(clock):
    return sum(int(part) * 60**place for place, part in enumerate(reversed(clock.split(":"))))


def check(resources, known):
    for name, value in resources.items():
        if name not in known:
            raise Refusal(f"qsub: Unknown resource: {name}", 187)
        if not re.fullmatch(known[name], value, re.IGNORECASE):
            raise Refusal(f"qsub: Illegal attribute or resource value Resource_List.{name}", 166)


def number_of(identifier):
    """A shortened server's name is not one that can be reached."""
    number, _, host = identifier.partition(".")
    if not number.isdigit():
        raise Refusal(f"illegally formed job identifier: {identifier}")
    if host not in ("", SERVER, SERVER.partition(".")[0]):
        raise Refusal(f"Unknown Host.\ncannot connect to server {host} (errno=15008)", 255)
    return int(number)


def listable(server, jobs):
    """A moved job is left out of the server's listing, though qstat finds it by its id."""
    return [] if server.quirk("moved") is not None else list(jobs)


def attributes(server, job, state):
    comment = server.quirk("comment") if job["phase"] == "queued" else None
    return {
        **({"comment": comment} if comment else {}),
        "Job_Name": job["name"],
        "Job_Owner": f"{job.get('owner', USER)}@{SERVER}",
        "job_state": state,
        "queue": job["options"].get("-q", "main"),
        "Output_Path": f"{SERVER}:{job['output']}",
        **{f"Resource_List.{name}": value for name, value in job["resources"].items()},
        "Variable_List": ",".join(f"{name}={value}" for name, value in job["variables"].items()),
    }


def print_full(job, values):
    _print_record(f"Job Id: {job['number']}.{SERVER}", values)


def _print_record(head, values):
    print(head)
    for name, value in values.items():
        line = f"    {name} = {value}"
        print("\n\t".join([line[:79], *(line[at : at + 71] for at in range(79, len(line), 71))]))
    print()


def print_status(server, options):
    """With -B of the server, and with -Q of its queues."""
    if "-B" in options:
        values = {"default_queue": "main", "resources_max.walltime": f"{_SERVER_HOURS}:00:00"}
        return _print_record(f"Server: {SERVER}", values)
    jobs = server.jobs().values()
    for queue, values in _QUEUES.items():
        phases = [job["phase"] for job in jobs if job["options"].get("-q", "main") == queue]
        counts = dict.fromkeys(("Transit", "Queued", "Held", "Waiting", "Running", "Exiting", "Begun"), 0)
        counts |= {"Queued": phases.count("queued"), "Running": phases.count("running")}
        for state, count in re.findall(r"(\w+):(\d+)", server.quirk("strangers") or ""):
            counts[state] += int(count) * (queue == "main")
        states = " ".join(f"{state}:{count}" for state, count in counts.items())
        usual = {"queue_type": "Execution", "state_count": states, "enabled": "True", "started": "True"}
        _print_record(f"Queue: {queue}", usual | values)
    return None


def print_nodes(server, describe):
    """`describe` gives a node's attributes from its CPUs, those in use, its GB and its GPUs."""
    connect(server, "pbsnodes")
    used = 7 if server.quirk("busy") is not None else 2
    for name, state, *sizes in (
        ("node1", "free", 8, used, 16, 0),
        ("node2", "job-exclusive", 8, 8, 32, 2),
        ("node3", "down,offline", 12, 0, 64, 0),
    ):
        lines = (f"     {key} = {value}\n" for key, value in {"state": state, **describe(*sizes)}.items())
        print(f"{name}\n{''.join(lines)}")


def print_table(rows):
    """The alternative display, in which ids and names are cut short."""
    if rows:
        print(f"\n{SERVER}:\n{'':60}Req'd  Req'd   Elap")
        print("Job ID          Username Queue    Jobname    SessID NDS TSK Memory Time  S Time")
        print("--------------- -------- -------- ---------- ------ --- --- ------ ----- - -----")
    for job, state in rows:
        identifier = f"{job['number']}.{SERVER}"[:14] + "*"
        print(
            f"{identifier} {USER:8.8} main     {job['name']:10.10}    --    1   1    --  01:00 {state}   -- "
        )
