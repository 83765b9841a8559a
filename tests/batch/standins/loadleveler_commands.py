"""LoadLeveler's llsubmit, llq and llcancel. An ended job is forgotten at once, unless `history` is on."""

import os
import re

from queue_server import BANNER, QUEUES, USER, Refusal, complain, read

HOST = "schedd-2.cluster.example.org"
_TIME = r"(\d+:){0,2}\d+"
_RESOURCE = r"(ConsumableCpus\(\d+\)|ConsumableMemory\(\d+ ?[kmg]b\)|GPUs\(\d+\))"
_KEYWORDS = {
    **dict.fromkeys(("job_name", "class", "account_no", "group", "output", "error", "initialdir"), r"\S+"),
    **dict.fromkeys(("node", "tasks_per_node", "total_tasks"), r"[1-9]\d*"),
    **dict.fromkeys(("resources", "node_resources"), rf"{_RESOURCE}( {_RESOURCE})*"),
    "comment": ".*",
    "environment": ".+",
    "job_type": "serial|parallel|mpich",
    "node_usage": "shared|not_shared",
    "notification": "always|error|start|never|complete",
    "requirements": r'\(Feature == "\w+"\)( && \(Feature == "\w+"\))*',
    "restart": "yes|no",
    "shell": r"/\S+",
    "wall_clock_limit": rf"{_TIME}(,{_TIME})?",
}
_NO_JOBS = "llq: There is currently no job status to report."


def _connect(server, command, status=1):
    if server.quirk("down") is not None:
        raise Refusal(f"{command}: 2539-463 Cannot connect to {HOST} on port 9614. errno = 111", status)


def _refused(message):
    return Refusal(f"llsubmit: {message}\nllsubmit: 2512-051 This job has not been submitted to LoadLeveler.")


def _steps(script):
    """Statements count wherever they are in the file, and each `queue` ends a step."""
    steps, keywords = [], {}
    for statement in re.findall(r"^[ \t]*#[ \t]*@(.*)$", script, re.MULTILINE):
        name, _, value = (part.strip() for part in statement.partition("="))
        name = name.lower()
        if name == "queue":
            steps.append(dict(keywords))
        elif name not in _KEYWORDS:
            raise _refused(f'2512-060 Syntax error: "{name}" unknown command file keyword.')
        elif not re.fullmatch(_KEYWORDS[name], value, re.IGNORECASE):
            raise _refused(f'2512-061 Syntax error: "{name} = {value}" unknown command file value.')
        else:
            keywords[name] = value
    if not steps:
        raise _refused('2512-058 The command file does not contain any "queue" keywords.')
    return steps


def _check(keywords):
    layout = keywords.keys() & {"node", "tasks_per_node", "total_tasks"}
    if layout and keywords.get("job_type", "serial") == "serial":
        raise _refused(f'2512-585 The "{min(layout)}" keyword is only valid for "job_type = parallel" steps.')
    if {"tasks_per_node", "total_tasks"} <= layout:
        raise _refused(f"2512-145 These keywords are not compatible: {', '.join(sorted(layout))}.")
    if keywords.get("class", "main") not in QUEUES:
        raise _refused(f'Class "{keywords["class"]}" is not valid for user "{USER}".')


def llsubmit(server, arguments):
    if len(arguments) != 1:
        raise Refusal("Usage: llsubmit [-H] [-?] [-v] [-q] [cmdfile | -]")
    script = read(0 if arguments[0] == "-" else arguments[0])
    steps = _steps(script)
    keywords = steps[0]
    _check(keywords)
    _connect(server, "llsubmit")
    exported = dict(os.environ) if "COPY_ALL" in keywords.get("environment", "") else {}
    clock = reversed(keywords.get("wall_clock_limit", "0").partition(",")[0].split(":"))
    job = server.submit(
        script,
        lambda number: exported | {"LOADL_STEP_ID": f"{HOST}.{number}.0"},
        name=keywords.get("job_name", HOST),
        options=keywords,
        steps=len(steps),
        seconds=sum(int(part) * 60**place for place, part in enumerate(clock)),
        output=keywords.get("output", os.devnull),
        error=keywords.get("error", os.devnull),
        folder=keywords.get("initialdir", os.getcwd()),
    )
    if server.quirk("banner") is not None:
        complain('llsubmit: Processed command file through Submit Filter: "/etc/loadl/filter.2".')
        print(BANNER, end="")
    several = f" with {len(steps)} job steps" if len(steps) > 1 else ""
    print(f'llsubmit: The job "{HOST}.{job["number"]}"{several} has been submitted.')


def _fields(server, job):
    ended = {"": "C", "cancelled": "CA", "walltime": "RM"}[job["cause"]]
    host = HOST if server.quirk("short_id") is None else HOST.partition(".")[0]
    return {
        "%id": f"{host}.{job['number']}.0",
        "%jn": job["name"],
        "%c": job["options"].get("class", "main"),
        "%st": server.quirk("state") or {"queued": "I", "running": "R", "ended": ended}[job["phase"]],
    }


def llq(server, arguments):
    names = [word for word in arguments if word.startswith("%")]
    if "-r" not in arguments or not names:
        raise Refusal("Usage: llq [-u userlist] [-r category_list]")
    if server.quirk("down") is not None:
        # Nothing says that a failure always shows in the exit status, so this takes the harder case.
        print(_NO_JOBS)
        _connect(server, "llq", status=0)
    owner = arguments[arguments.index("-u") + 1] if "-u" in arguments else None
    history = server.quirk("history") is not None
    jobs = [job for job in server.listed().values() if history or job["phase"] != "ended"]
    if "-c" in arguments:
        jobs = [
            job for job in jobs if job["options"].get("class", "main") == arguments[arguments.index("-c") + 1]
        ]
    rows = [_fields(server, job) for job in jobs if owner in (None, job.get("owner", USER))]
    print("\n".join("!".join(row[name] for name in names) for row in rows) or _NO_JOBS)


def llstatus(server, arguments):
    _connect(server, "llstatus")
    print("8!Idle\n8!Running\n8!Down")


def llcancel(server, arguments):
    _connect(server, "llcancel")
    jobs = server.jobs()
    for identifier in arguments:
        found = re.fullmatch(rf"(?:{re.escape(HOST)}|schedd-2)\.(\d+)(\.0)?", identifier)
        if not found:
            raise Refusal(f'llcancel: "{identifier}" is not a valid job id.')
        if int(found[1]) in jobs:
            server.cancel(int(found[1]))
    print("llcancel: Cancel command has been sent to the central manager.")
