"""How soon a subscriber hears of a change, and what following a campaign costs it."""

import os
import threading
import time
from datetime import datetime
from statistics import median

from dirac_wms.client import Client
from dirac_wms.client.events import BEGINNING, Subscription
from dirac_wms.core.errors import Unavailable
from scripts.benchmarks.harness import TRUE, databases, run_to_the_end, seconds, serving, show
from tests.support.cluster import Cluster

JOBS = int(os.environ.get("JOBS", "5000"))
BYSTANDERS = 100
CHANGES = 100


def follow(cluster: Cluster, job: int, delays: list[float]) -> threading.Thread:
    """Until the job ends. An event's time is from before its commit, so the delays include that."""

    def listen() -> None:
        with client:
            try:
                for event in subscription:
                    delays.append(time.time() - datetime.fromisoformat(event["Time"]).timestamp())
            except Unavailable:
                pass

    client = Client.from_login(cluster.endpoint.login_string(), patience_seconds=0)
    subscription = Subscription(client, job, until_final=True)
    thread = threading.Thread(target=listen, daemon=True)
    thread.start()
    return thread


def submit(cluster: Cluster, jdl: str) -> int:
    return cluster.client.submit(cluster.write("job.jdl", jdl), hold=True)["JobID"]


def delay_of_single_changes(cluster: Cluster) -> float:
    jobs, delays = [submit(cluster, TRUE + 'Site = "nowhere";') for _ in range(2)], []
    threads = [follow(cluster, jobs[0], delays), *(follow(cluster, jobs[1], []) for _ in range(BYSTANDERS))]
    for step in range(CHANGES):
        time.sleep(0.05)
        (cluster.client.hold if step % 2 else cluster.client.release)(jobs[0])
    cluster.client.kill(jobs)
    for thread in threads:
        thread.join()
    return median(delays)


def campaign_seconds(cluster: Cluster, how: str, delays: list[float]) -> float:
    """With `how` empty, nothing follows the history: it asks for the parent's state ten times a second."""
    client, parent = cluster.client, submit(cluster, f"{TRUE} Parameters = {JOBS};")
    while sum(client.status(parent)[0]["Subjobs"].values()) < JOBS:
        time.sleep(0.1)

    def run_it() -> None:
        client.release(parent)
        if how:
            client.wait(parent)
        while client.status(parent)[0]["Status"] != "Outputready":
            time.sleep(0.1)

    thread = follow(cluster, parent, delays) if how == "subscribe" else None
    took = seconds(run_it)
    if thread:
        thread.join()
    return took


def run() -> None:
    for name, new_database in databases():
        with serving(new_database()) as cluster:
            cluster.start_agent()
            run_to_the_end(
                cluster, f"{TRUE} Parameters = 100;"
            )  # so that the first campaign has its pilot too
            delays: list[float] = []
            alone, waited, followed = (
                campaign_seconds(cluster, how, delays) for how in ("", "wait", "subscribe")
            )
            show(f"jobs a second with `wait`, against none, {name}", f"{alone / waited:.2f}x")
            show(f"the same with a subscriber to every step, {name}", f"{alone / followed:.2f}x")
            show(f"from a step to that subscriber, median, {name}", f"{median(delays) * 1000:.0f} ms")
            delay = delay_of_single_changes(cluster)
            what = f"from a state change to one of {BYSTANDERS + 1} subscribers, {name}"
            show(what, f"{delay * 1000:.0f} ms", "50 ms", delay < 0.05)
            head, began = int(Subscription(cluster.client).cursor), time.perf_counter()
            page = {"cursor": BEGINNING, "more": True}
            while page["more"]:
                page = cluster.client.session.call(
                    "getJobEvents", owner="nobody", cursor=page["cursor"], timeoutSeconds=0
                )
            rate = head / (time.perf_counter() - began)
            show(f"catching up past other owners' events, {name}", f"{rate:,.0f} a second")
