"""A server that has something of everything, and for each operation a request that it accepts."""

import base64
import contextlib
import hashlib
import tempfile
from collections.abc import Iterator

from dirac_wms.api.operations.table import Operation
from tests.support.cluster import Cluster

TRUE = 'Executable = "/bin/true";'
_DATA = b"text"
_SHA256 = hashlib.sha256(_DATA).hexdigest()
_CE = {"name": "ce", "type": "local", "cores": 1, "memory_mb": 100, "seconds": 100, "tags": ["t"]}
_CE |= {"platform": "p", "attributes": {"A": 1}, "storage_elements": [], "reason": "r", "owners": ["o"]}
_CE |= {"start": "true", "preempt": "false", "banned_users": ["b"]}
_BY_ARGUMENT = {
    **dict.fromkeys(
        ["after", "attempt", "before", "offset", "since", "timeoutSeconds", "waitSeconds", "parent"], 0
    ),
    **dict.fromkeys(["id", "depth", "limit", "weight"], 1),
    **dict.fromkeys(["lastSeconds", "leaseSeconds", "lifetimeSeconds", "maxJobs", "maxCores"], 1000),
    **dict.fromkeys(["reason", "text", "batchId", "fileName", "ce", "node"], "ce"),
    **dict.fromkeys(
        ["group", "dialect", "element", "requestId", "jobType", "action", "status", "cursor"], ""
    ),
    **dict.fromkeys(["name", "pattern"], "/data/a"),
    "ids": [1, "2-3"],
    "jdl": TRUE,
    "site": "other",
    "owner": "ana",
    "names": ["/data/a"],
    "data": base64.b64encode(_DATA).decode(),
    "ces": [_CE],
    "updates": [{"id": 2, "batchId": "1", "ended": ""}],
    "until": 2e9,
    "inputs": {},
}
_BY_OPERATION = {
    "getAccounting": {"by": ["owner"], "since": "2020-01-01", "until": "2040-01-01"},
    "listData": {"after": ""},
    "listPilots": {"ids": [1]},
    "getJobFile": {"kind": "stdout"},
    "markFetched": {"files": [{"JobID": 1, "Attempt": 1, "Kinds": ["stdout"]}]},
    "getWhy": {"id": 0},
    "modifyJobs": {"changes": {"Priority": "5", "Requirements": "true", "Site": '"A"'}},
    "setPolicy": {"changes": {"start": "true"}},
    "setSiteState": {"state": "Active"},
    "setShare": {"group": "users"},
    "putData": {"overwrite": True},
    "getJobBytes": {"sha256": ""},
    "registerData": {"name": "/data/b", "element": "server", "path": "b", "sha256": _SHA256},
    "replicateData": {"element": "server"},
    "createToken": {"group": "users", "role": "agent", "sites": ["other"]},
    "publishPilotFiles": {
        "files": [{"name": "f", "kind": "regular", "sha256": _SHA256}],
        "attributes": {"A": 1},
        "expressions": {"B": "A > 0"},
    },
    "delegateCredential": {"secret": "a.b.c"},
}


def example(operation: Operation) -> dict[str, object]:
    known = {name: _BY_ARGUMENT[name] for name in operation.argument_names if name in _BY_ARGUMENT}
    return known | _BY_OPERATION.get(operation.name, {})


@contextlib.contextmanager
def furnished(database_url: str | None) -> Iterator[Cluster]:
    """Its agent is gone again, so nothing that a fuzzer submits is ever run."""
    with tempfile.TemporaryDirectory() as top, Cluster(top, database_url) as cluster:
        cluster.start_server()
        agent = cluster.start_agent()
        cluster.cli("wait", cluster.submit('Executable = "/bin/echo";'))
        agent.terminate()
        agent.wait()
        cluster.client.session.call("setSiteState", site="here", state="Banned")
        cluster.submit(f"{TRUE} Parameters = 3;")
        cluster.put("/data/a", _DATA.decode())
        cluster.client.session.call("pollDemand", site="other", ces=[_CE])
        cluster.client.session.call("createPilot", site="other", ce="ce")
        yield cluster


def server_log(cluster: Cluster) -> str:
    return next(cluster.folder.glob("*-serve.log")).read_text(errors="replace")
