"""What the stand-ins of PBS Pro and Torque share."""

import os
import re
import shlex
import sys

from queue_server import BANNER, QUEUES, USER, Refusal, leading_directives, parse_options, read

SERVER = "head-node-01.cluster.example.org"
SIZE = r"\d+([kmgt]?[bw])?"
TIME = r"(\d+:){0,2}\d+"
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
    if options.get("-q", "main") not in QUEUES:
        raise Refusal("qsub: Unknown queue", 170)
    name = options.get("-N", "STDIN")
    # A colon in a path would end a host's name.
    if any(":" in options.get(option, "") for option in ("-o", "-e")):
        raise Refusal("qsub: illegal -o value", 2)
    output, error = (os.path.abspath(options.get(f"-{s}", f"{name}.{s}")) for s in "oe")
    exported = dict(os.environ) if "-V" in options else {}
    clock = reversed(resources.get("walltime", "0").split(":"))
    job = server.submit(
        script,
        lambda number: exported | {"PBS_JOBID": f"{number}.{SERVER}", "PBS_O_WORKDIR": os.getcwd()},
        name=name,
        options=options,
        resources=resources,
        seconds=sum(int(part) * 60**place for place, part in enumerate(clock)),
        output=output,
        error=output if options.get("-j") == "oe" else error,
        folder=options.get("-d", server.folder),
    )
    if server.quirk("banner") is not None:
        print(BANNER + "17", end=" jobs are ahead of yours\n")
    print(job["number"] if server.quirk("short_id") is not None else f"{job['number']}.{SERVER}")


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


def attributes(job, state):
    return {
        "Job_Name": job["name"],
        "Job_Owner": f"{job.get('owner', USER)}@{SERVER}",
        "job_state": state,
        "queue": job["options"].get("-q", "main"),
        "Output_Path": f"{SERVER}:{job['output']}",
        **{f"Resource_List.{name}": value for name, value in job["resources"].items()},
        "Variable_List": ",".join(f"{name}={value}" for name, value in job["variables"].items()),
    }


def print_full(job, values):
    print(f"Job Id: {job['number']}.{SERVER}")
    for name, value in values.items():
        line = f"    {name} = {value}"
        print("\n\t".join([line[:79], *(line[at : at + 71] for at in range(79, len(line), 71))]))
    print()


def print_queues(server):
    print(f"\nserver: {SERVER}\n\nQueue            Memory CPU Time Walltime Node   Run   Que   Lm  State")
    print("---------------- ------ -------- -------- ---- ----- ----- ----  -----")
    jobs = server.jobs().values()
    for queue in QUEUES:
        phases = [job["phase"] for job in jobs if job["options"].get("-q", "main") == queue]
        counts = f"{phases.count('running'):5} {phases.count('queued'):5}"
        print(f"{queue:16}   --      --    48:00:00    2 {counts}   --   E R")


def print_nodes(server, cpus):
    connect(server, "pbsnodes")
    for name, state in (("node1", "free"), ("node2", "job-exclusive"), ("node3", "down,offline")):
        print(f"{name}\n     state = {state}\n     {cpus} = 8\n     status = ncpus=64,state=free\n")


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
