"""One user's costly input leaves a real server serving the others, and obeying TERM."""

import contextlib
import threading

from dirac_wms.client import Client
from dirac_wms.core.errors import WmsError
from dirac_wms.services.matching.expressions import TOO_SLOW
from tests.support.cluster import Cluster, until
from tests.support.costly import ANY_RULE, BACKTRACKING, RULES

TRUE = 'Executable = "/bin/true";'


def workers(cluster):
    return [pid for pid, words in cluster.processes().items() if "dirac_wms.jdl.classads.worker" in words]


def test_costly_expressions_stop_neither_others_nor_a_restart(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start_server()
        ana = Client(cluster.endpoint.url, cluster.client.create_token("ana"))
        submitted, modified = (
            ana.session.call("submitJob", jdl=TRUE + rest) for rest in (BACKTRACKING, RULES)
        )
        ana.modify(modified, changes={"Requirements": ANY_RULE})
        assert cluster.stop_server() == 0
        cluster.start_server()
        cluster.start_agent()
        others = [cluster.submit(TRUE + rest) for rest in ("", 'Requirements = regexp("^h", other.Site);')]
        cluster.cli("wait", *others)
        for job in (submitted, modified):
            cluster.await_state(job, "Held")
            assert cluster.job(job)["MinorStatus"] == TOO_SLOW
        assert TOO_SLOW in cluster.cli("why", cluster.write("slow.jdl", TRUE + BACKTRACKING)).stdout
        ana.release(submitted)
        ana.close()
        assert cluster.stop_server() == 0
        until(lambda: not workers(cluster), "the workers to end")
        assert "Traceback" not in cluster.logs()


def test_term_ends_a_long_parse(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start_server()

        def submit():
            endpoint = cluster.endpoint
            with (
                Client(endpoint.url, endpoint.token, patience_seconds=0) as client,
                contextlib.suppress(WmsError),
            ):
                client.session.call_once("submit", jdl=f'{TRUE} Arguments = "{"a " * 4_000_000}";')

        def is_parsing():
            with open(f"/proc/{cluster.server.pid}/statm") as sizes:
                return int(sizes.read().split()[1]) * 4096 > 130e6

        sender = threading.Thread(target=submit)
        sender.start()
        until(is_parsing, "the parse to be under way")
        assert cluster.stop_server() == 0
        sender.join()
        cluster.start_server()
        assert cluster.client.jobs() == []
