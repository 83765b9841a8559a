"""BQS's qsub, qjob and qdel, as far as two old adapters tell of them.

They tell that jobs are known by name and leave the list when they end. The replies and columns are invented.
"""

import os
import shlex
import sys

from queue_server import BANNER, QUEUES, USER, Refusal, complain, leading_directives, parse_options

_VALUED = {"-C", "-N", "-o", "-e", "-l", "-q"}


def _connect(server):
    if server.quirk("down") is not None:
        raise Refusal("BQS: cannot connect to the server")


def _parse(words):
    pairs, _ = parse_options(words, _VALUED, {"-V"}, lambda option: Refusal(f"qsub: bad option {option}"))
    resources = (
        item.partition("=") for option, value in pairs if option == "-l" for item in value.split(",")
    )
    return dict(pairs) | {name: value for name, _, value in resources}


def qsub(server, arguments):
    given, script, options = _parse(arguments), sys.stdin.read(), {}
    for line in leading_directives(script, given["-C"]) if "-C" in given else ():
        options |= _parse(shlex.split(line))
    options |= given
    _connect(server)
    if options.get("-q", "main") not in QUEUES:
        raise Refusal(f"qsub: unknown class {options['-q']}")
    name = options.get("-N", "STDIN")
    exported = dict(os.environ) if "-V" in options else {}
    server.submit(
        script,
        lambda _: exported | {"QSUB_REQNAME": name},
        name=name,
        options=options,
        output=options.get("-o", os.devnull),
        error=options.get("-e", os.devnull),
        folder=server.folder,
    )
    print(f"{BANNER if server.quirk('banner') is not None else ''}request accepted")


def qjob(server, arguments):
    _connect(server)
    if "-nh" not in arguments:
        print("JOBNAME USER STATUS WORKER CLASS CPU")
    for job in server.listed().values():
        if job["phase"] != "ended":
            name = job["name"] if "-wide" in arguments else job["name"][:12]
            print(name, USER, server.quirk("state") or job["phase"].upper(), "ccwl01 main 12/ 3000")


def qdel(server, arguments):
    _connect(server)
    live = {job["name"]: number for number, job in server.jobs().items() if job["phase"] != "ended"}
    for name in arguments:
        if name in live:
            server.cancel(live[name])
        else:
            complain(f"qdel: no job {name}")
    return 0 if live.keys() >= set(arguments) else 1
