"""Separate submissions of one job each, from 20 users at once."""

from statistics import median

from scripts.benchmarks.harness import cpu_seconds, databases, seconds, serving, show
from scripts.benchmarks.load import Submitter, flat_out
from tests.support.cluster import Cluster, until

CLIENTS, ROUNDS, ROUND_SECONDS = 20, 3, 4


def measure(name: str, cluster: Cluster) -> None:
    def all_wait() -> bool:
        return sum(queue["Waiting"] for queue in cluster.client.queues()) == len(accepted)

    session, accepted = cluster.client.session, set()
    session.call("pollDemand", site="here", ces=[{"name": "ce", "cores": 8, "trusted_owners": ["*"]}])
    tokens = [session.call("createToken", owner=f"user{number}") for number in range(CLIENTS)]
    clients = [Submitter(cluster, token, accepted) for token in tokens]
    used = cpu_seconds(cluster.server.pid)
    rate = median(flat_out(clients, ROUND_SECONDS) for _ in range(ROUNDS))
    lag = seconds(lambda: until(all_wait, "every job to reach its queue"))
    used = cpu_seconds(cluster.server.pid) - used
    show(f"{CLIENTS} clients on {name}", f"{rate:,.0f} a second", "500", rate >= 500)
    show("  the server's CPU for each", f"{1000 * used / len(accepted):.2f} ms")
    show(f"  all {len(accepted):,} are Waiting after another", f"{lag:.2f} s")


def run() -> None:
    for name, new_database in databases():
        with serving(new_database()) as cluster:
            measure(name, cluster)
