"""What a site sets and is told: its settings, its audit log, its wrappers, and its own faults."""

import hashlib
import json

import pytest

from dirac_wms.agents.main import load_settings
from dirac_wms.core.errors import BadInput
from dirac_wms.wire.startup import FAULT_ATTRIBUTE
from tests.pilot.items import tar
from tests.support.accounts import MAPPED, UNRULED
from tests.support.needs import ROOT

pytestmark = pytest.mark.server


def settings(text):
    return load_settings(None, [f"ces=[{{isolation: {text}}}]"], None, None, None).ces[0].isolation


def test_only_mapped_owners_are_advertised(tmp_path):
    (tmp_path / "map").write_bytes(b'\xef\xbb\xbf# ours\r\n\r\n"Ana P" nobody\r\nbob daemon\r\n')
    given = settings(f"{{method: sudo, required: true, account_map: {tmp_path}/map}}")
    told = {"isolation": "sudo", "require_isolation": True, "trusted_owners": [], "owners": ["Ana P", "bob"]}
    assert given.advertised() == told
    assert given.for_pilot()["accounts"] == {"Ana P": "nobody", "bob": "daemon"}
    assert "owners" not in settings("{method: bubblewrap}").advertised()
    manual = (ROOT / "docs/sites/isolation.md").read_text()
    assert [name for name in given.__struct_fields__ if f"| `{name}` |" not in manual] == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{required: true, method: none}", "with no method"),
        ("{required: true, trusted_owners: [ana]}", "no trusted_owners"),
        ("{trusted_owners: ['a/b']}", "a trusted owner"),
        ("{method: sudo}", "needs an account_map"),
        ("{method: sudo, account_map: /no/such}", "can't read the account map"),
        ("{method: sudo, account_map: /dev/null}", "names nobody"),
        ("{method: bubblewrap, account_map: /dev/null}", "only for the method sudo"),
        ("{hide: [a]}", "absolute path"),
        ("{bind: [data]}", "absolute path"),
        ('{audit_log: "/a\\0"}', "NUL"),
    ],
)
def test_settings_that_cannot_work_are_refused(text, cause):
    with pytest.raises(BadInput, match=cause):
        settings(text)


def test_a_failure_to_switch_is_the_nodes_fault(start, accounts):
    mapped = {"eve": UNRULED, **MAPPED, "gone": "wmstest-gone", "self": accounts.pilot}
    worker = start("sudo", override={"accounts": mapped})
    assert worker.node()["Isolation"] == "sudo"
    for owner, cause in (
        ("eve", "Can't switch to the job's account: sudo: a password is required"),
        ("gone", "no account wmstest-gone"),
        ("self", "isolates nothing"),
        ("stranger", "no account for stranger"),
    ):
        report = worker.run(f"touch {worker.meeting}/ran", owner=owner)
        assert (report["outcome"], "exit_code" in report) == ("unfit", False)
        assert cause in report["message"]
    assert not (worker.meeting / "ran").exists()


def test_awkward_inputs_cannot_get_a_node_blamed(start):
    worker = start("sudo")
    data = tar({"/".join(["d" * 250] * 20): b""})
    sha256 = hashlib.sha256(data).hexdigest()
    worker.server.store[sha256] = data
    report = worker.run("true", inputs=[{"name": "deep", "sha256": sha256}])
    assert (report["outcome"], report["message"]) == (
        "lost",
        "The job's inputs can't be handed over to its account",
    )


def test_a_sandbox_that_cannot_be_made_is_the_nodes_fault(start, accounts):
    program = accounts.new_folder() / "bwrap"
    program.write_text('#!/bin/sh\nexec /usr/bin/bwrap "$@"\n')
    program.chmod(0o755)
    worker = start("bubblewrap", environment={"PATH": f"{program.parent}:/usr/bin:/bin"})
    assert worker.node()["Isolation"] == "bubblewrap"
    program.write_text('#!/bin/sh\nexec /usr/bin/bwrap --bind /no/such /x "$@"\n')
    report = worker.run("true")
    assert report["outcome"] == "unfit"
    assert report["message"].startswith("Can't set up the job's sandbox: bwrap: ")


def test_a_pilot_never_runs_a_job_with_less_than_it_must_have(start):
    worker = start()
    assert (worker.node()["Isolation"], worker.node()["HasApptainer"]) == ("none", False)
    assert "isolation.method" in worker.node()["IsolationFault"]
    assert [worker.run("true", **need)["outcome"] for need in ({"isolate": True}, {"container": "/x"})] == [
        "unfit",
        "unfit",
    ]


@pytest.mark.parametrize(
    ("method", "override", "cause"),
    [
        ("sudo", {"accounts": {"eve": UNRULED}}, "a password is required"),
        ("none", {"audit_log": "/no/such/log"}, "The audit log /no/such/log can't be written"),
    ],
)
def test_a_node_that_cannot_do_as_the_site_says_takes_no_job(method, override, cause, start):
    assert cause in start(method, override=override).node()[FAULT_ATTRIBUTE]


def test_the_audit_log_names_each_payloads_real_owner(start, accounts):
    folder, owner = accounts.new_folder(), 'ana"\n{"owner": "bob"} \u2028é'
    worker = start(
        "sudo",
        isolation={"audit_log": f"{folder}/{{host}}.log"},
        override={"accounts": {owner: MAPPED["ana"]}},
    )
    assert "Permission denied" in worker.errors(worker.run(f"cat {folder}/*", owner=owner, group="lhcb"))
    (path,) = folder.iterdir()
    first, last = map(json.loads, path.read_text().splitlines())
    facts = {
        "owner": owner,
        "group": "lhcb",
        "job": 1,
        "attempt": 1,
        "account": MAPPED["ana"],
        "host": path.stem,
    }
    assert (facts | {"event": "start"}).items() <= first.items()
    assert (
        facts | {"event": "end", "pid": first["pid"], "outcome": "failed", "exit_code": 1}
    ).items() <= last.items()
    path.chmod(0o400)
    assert worker.run(f"touch {worker.meeting}/ran", owner=owner)["outcome"] == "unfit"
    assert not (worker.meeting / "ran").exists()


@pytest.mark.parametrize("method", ["none", "sudo", "bubblewrap", "landlock"])
def test_wrappers_are_sourced_as_the_payload(method, start, server):
    first = 'names=(a b); export WHO=$(id -un) PATH="$PATH:/sbin"; set -- spoilt; [ -n "$QUIT" ] && exit 0'
    second = '[ -n "$WRAP" ] && exec env AROUND=yes "$@"'
    manifest = server.publish(("1.sh", "wrapper", first), ("2.sh", "wrapper", second))
    worker = start(method, manifests=[manifest])
    account = MAPPED["ana"] if method == "sudo" else "wmstest-pilot"
    assert worker.says("echo $WHO $AROUND") == f"{account}\n"
    assert worker.says("echo $AROUND", environment={"WRAP": "1"}) == "yes\n"
    assert "ldconfig" in worker.says({"executable": "ldconfig", "arguments": ["--version"]})
    report = worker.run("true", environment={"QUIT": "1"})
    assert (report["outcome"], report["message"]) == (
        "lost",
        "A wrapper script ended before the payload began",
    )
