"""What a real agent costs while it follows many batch jobs, in a scripted system where they only queue."""

import time

from scripts.benchmarks.harness import TRUE, memory_mb, serving, show
from tests.batch.contract import start_agent

POLL_SECONDS, WATCHED_SECONDS = 2, 20


def follow(jobs: int) -> tuple[float, int]:
    """The agent's peak memory, and its status commands in a fixed time once all the jobs are queued."""
    with serving() as cluster:
        queue, polls = cluster.write("queue", ""), cluster.write("polls", "")
        submit = cluster.write(
            "submit",
            f'#!/bin/sh\nname=$(sed -n "s/^#Q //p")\n'
            f'echo "$name $name PEND" >>{queue}; echo "queued $name"\n',
        )
        status = cluster.write("status", f"#!/bin/sh\necho >>{polls}; cat {queue}\n")
        options = {
            "submit": [str(submit)],
            "submit_pattern": r"^queued (?P<id>\S+)",
            "prefix": "#Q",
            "templates": ["{name}"],
            "status": [str(status)],
            "status_pattern": r"^(?P<id>\S+) (?P<name>\S+) (?P<state>\w+)$",
            "queued_states": ["PEND"],
            "running_states": ["RUN"],
            "cancel": ["/bin/true", "{ids}"],
        }
        caps = dict.fromkeys(
            ("max_queued_pilots", "max_pilots", "submissions_per_minute", "total_cpus"), 1_000_000
        )
        cluster.submit(f"{TRUE} Parameters = {jobs};")
        agent = start_agent(
            cluster, {"type": "custom", "options": options, "poll_seconds": POLL_SECONDS, **caps}
        )
        while queue.read_text().count("\n") < jobs:
            if agent.poll() is not None:
                raise SystemExit(cluster.logs())
            time.sleep(1)
        before = polls.stat().st_size
        time.sleep(WATCHED_SECONDS)
        return memory_mb(agent.pid, "VmHWM"), polls.stat().st_size - before


def run() -> None:
    (_, few), (peak, many) = follow(100), follow(10_000)
    show("the agent's peak memory with 10,000 batch jobs", f"{peak:.0f} MB", "150 MB", peak < 150)
    figure = f"{many}, against {few}"
    show(
        f"status commands in {WATCHED_SECONDS} s, against those with 100 jobs",
        figure,
        "no more",
        0 < many <= few + 1,
    )
