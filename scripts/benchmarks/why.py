"""How fast `why` answers, and how soon a newcomer starts, with many sites and a long queue."""

from statistics import median

from dirac_wms.client.why import why_file, why_job
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.transport import Connection
from scripts.benchmarks.harness import TRUE, databases, seconds, serving, show
from tests.support.cluster import until

SITES, WAITING, ROUNDS = 100, 100_000, 5
TARGET_SECONDS = 0.2
REQUIREMENTS = "Requirements = other.Cpus >= 1 && other.Speed > {};"


def run() -> None:
    for name, new_database in databases():
        with serving(new_database()) as cluster:
            measure(name, cluster)


def measure(name: str, cluster) -> None:
    client, session = cluster.client, cluster.client.session
    for site in range(SITES):
        shape = {"name": "ce", "cores": 8, "attributes": {"Speed": site}, "start": 'TARGET.Owner != "x"'}
        session.call("pollDemand", site=f"site{site}", ces=[shape | {"trusted_owners": ["*"]}])
    wishes = f"Parameters = {WAITING}; " + REQUIREMENTS.format(SITES // 2)
    parent = client.submit(cluster.write("many.jdl", TRUE + wishes))["JobID"]
    until(lambda: sum(queue["Waiting"] for queue in client.queues()) == WAITING, "the split")
    unfit = cluster.write("unfit.jdl", TRUE + REQUIREMENTS.format(SITES))
    stuck = client.submit(unfit)["JobID"]
    cluster.await_state(stuck, "Waiting")
    questions = {
        "the last subjob": (lambda: why_job(session, parent + WAITING), "own_jobs"),
        "the parent": (lambda: why_job(session, parent), "next"),
        "a job that no site fits": (lambda: why_job(session, stuck), "requirements"),
        "such a file": (lambda: why_file(session, unfit), "requirements"),
    }
    for what, (ask, kind) in questions.items():
        (cause,) = ask()["Causes"]
        if (cause["Kind"], len(cause["Sites"])) != (kind, SITES):
            raise SystemExit(f"why gave a wrong answer for {what}: {cause['Kind']}, {cause['Reason']}")
        took = median(seconds(ask) for _ in range(ROUNDS))
        show(f"why on {name}, for {what}", f"{took * 1000:.0f} ms", "200 ms", took < TARGET_SECONDS)
    newcomer_is_next(name, cluster)


def newcomer_is_next(name: str, cluster) -> None:
    session, node = cluster.client.session, {"host": "node", "attributes": {}}
    free = {"cores": 1, "memory_mb": 1000, "disk_mb": 1000, "gpus": 0}

    def next_job() -> int:
        token = session.call("createPilot", site=f"site{SITES - 1}", ce="ce")["token"]
        request = {"protocol": 1, "sequence": 1, "holding": [], "reports": [], "free": free}
        with Connection(Endpoint(cluster.endpoint.url, token)) as pilot:
            return pilot.call("sync", request | {"node": node | {"total": free}})["jobs"][0]["job"]

    next_job()
    token = session.call("createToken", owner="newcomer")
    job = cluster.submit(cluster.write("first.jdl", TRUE), env={"DIRAC_WMS_TOKEN": token})
    cluster.await_state(job, "Waiting")
    is_next = next_job() == job
    show(f"a newcomer's first job on {name}", "next" if is_next else "overtaken", "the next slot", is_next)
