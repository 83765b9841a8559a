"""Where the pilot's helper processes begin. Each loads only what it needs, from the pilot's compiled copy."""

from __future__ import annotations

import marshal
import os
import sys

SURVEY, SERVE = "survey", "serve"
# It begins each packet for the pilot. Any other is text that a helper, or bubblewrap, has printed.
ANSWER_MARK = b"\0"
PACKET_BYTES = 64 * 1024


def main() -> None:
    """The task is one of those above, or the method with which to confine this process before it serves."""
    task, plan_path = sys.argv[-2:]
    os.chdir("/")
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2:
            os.closerange(descriptor, descriptor + 1)
    try:
        with open(plan_path, "rb") as file:
            plan = marshal.load(file)
        if task != SERVE and "copies" in plan:
            from dirac_wms.pilot.isolation.id_mapping import mount_copies

            mount_copies(*plan["copies"])
        if task == SURVEY:
            from dirac_wms.pilot.isolation.survey import survey

            with open(plan_path, "wb") as answer:
                marshal.dump(survey(**plan), answer)
            os.write(1, ANSWER_MARK)
        elif task == "bubblewrap":
            os.execv(plan["bubblewrap"][0], plan["bubblewrap"])
        elif task == "namespaces":
            from dirac_wms.pilot.isolation import namespaces

            namespaces.enter(plan["mounts"])
            os.setsid()
            # Until then /proc/self/exe leads to the node's own Python, on a mount that can be written.
            os.execv(plan["command"][0], plan["command"])
        else:
            if task == "landlock":
                from dirac_wms.pilot.isolation import broker

                broker.enter(plan["rules"], plan["files"], plan["features"], plan["shared_memory"])
            from dirac_wms.pilot.isolation.launcher import serve

            serve(plan)
    except OSError as error:
        os.write(2, os.fsencode(explain(error)))
        os._exit(1)
    # A thread of the survey may be stuck in a file system.
    os._exit(0)


def explain(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error)
