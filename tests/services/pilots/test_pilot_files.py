"""The sets of files that pilots start with, and their logs."""

import hashlib
import json
import os

import pytest

from dirac_wms.core.errors import BadInput, NotFound, NotPermitted
from dirac_wms.core.identity import Caller, Role
from dirac_wms.core.secrets_in_files import refuse_secrets
from dirac_wms.services.auth.tokens import new_token
from dirac_wms.services.pilots.pilot_files import (
    UNUSED_SECONDS,
    Listing,
    check_files,
    checked_values,
)
from dirac_wms.services.pilots.pilot_logs import KEPT_SECONDS
from dirac_wms.services.pilots.service import PilotUpdate
from dirac_wms.wire.startup import LOG_CHARACTERS
from tests.support.services import OPERATOR

AGENT_A, AGENT_B = (Caller(Role.AGENT, "admin", sites=(site,)) for site in "AB")
HASH = "0" * 64


def fetch(world, sha256):
    parts, size = world.wms.pilot_files.open(sha256)
    data = b"".join(parts)
    assert (len(data), hashlib.sha256(data).hexdigest()) == (size, sha256)
    return data


def publish(world, data, site="", caller=OPERATOR):
    files = world.wms.pilot_files
    return files.publish(caller, site, [Listing("f", files.put(data))], {}, {})


def test_a_site_gets_the_collaborations_set_and_then_its_own(world):
    files, large = world.wms.pilot_files, os.urandom(2_500_000)
    own, shared, _ = publish(world, large, "A", AGENT_A), publish(world, b""), publish(world, b"b", "B")
    assert files.sets(AGENT_A, "A")["manifests"] == [shared, own]
    assert [fetch(world, json.loads(fetch(world, m))["files"][0]["sha256"]) for m in (shared, own)] == [
        b"",
        large,
    ]
    assert [each["Site"] for each in files.records(AGENT_A, "")] == ["", "A"]
    assert files.publish(OPERATOR, "", [], {}, {}) == ""
    assert files.sets(AGENT_A, "A")["manifests"] == [own]
    for site in ("", "A"):
        with pytest.raises(NotPermitted):
            publish(world, b"x", site, AGENT_B)
    with pytest.raises(NotPermitted):
        files.records(AGENT_B, "A")


def test_a_users_sandbox_is_neither_served_nor_listed(world):
    sha256 = world.sandbox(b"private")
    with pytest.raises(NotFound):
        fetch(world, sha256)
    with pytest.raises(BadInput, match="doesn't have f"):
        world.wms.pilot_files.publish(OPERATOR, "", [Listing("f", sha256)], {}, {})


def test_a_replaced_set_stays_for_the_pilots_that_wait(world):
    def collect(seconds):
        world.now += seconds
        while world.wms.pilot_files.collect():
            pass

    old = publish(world, b"old")
    collect(2 * UNUSED_SECONDS)
    new = publish(world, b"new")
    collect(UNUSED_SECONDS - 1)
    gone = [old, json.loads(fetch(world, old))["files"][0]["sha256"]]
    assert fetch(world, gone[1]) == b"old"
    collect(2)
    assert fetch(world, json.loads(fetch(world, new))["files"][0]["sha256"]) == b"new"
    for sha256 in gone:
        with pytest.raises(NotFound):
            fetch(world, sha256)


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        (lambda: refuse_secrets(f"TOKEN={new_token()}".encode()), "a dirac-wms token"),
        (lambda: refuse_secrets(b"-----BEGIN RSA PRIVATE KEY-----\r\n" + b"A" * 64), "a private key"),
        (lambda: check_files([Listing("../f", HASH)]), "can't be called"),
        (lambda: check_files([Listing("..", HASH)]), "can't be called"),
        (lambda: check_files([Listing("t", HASH), Listing("t.tgz", HASH, "untar")]), "two of the files"),
        (lambda: check_files([Listing(str(n), HASH) for n in range(201)]), "at most 200"),
        (lambda: checked_values({"a b": 1}, {}), "can't name an attribute"),
        (lambda: checked_values({"a": 1}, {"A": "1"}), "set twice"),
        (lambda: checked_values({"a": "1\nb 2"}, {}), "one line"),
        (lambda: checked_values({"GLIDEIN_Max_Idle": "soon"}, {}), "whole number of seconds"),
        (lambda: checked_values({"GLIDEIN_Start": "(("}, {}), "GLIDEIN_Start: .* is not an expression"),
        (lambda: checked_values({}, {"Fast": "nosuch(1)"}), "the function 'nosuch' is unknown"),
        (lambda: checked_values({}, {"a": "b + 1", "b": "CPU"}), "may not refer to the expression b"),
        (lambda: checked_values({}, {"START": '"CPU > 1"'}), "is a string"),
        (lambda: checked_values({"GLIDEIN_Glexec_Use": "NEVER"}, {}), "policy set"),
    ],
)
def test_what_would_fail_on_every_worker_is_refused(act, cause):
    with pytest.raises(BadInput, match=cause):
        act()


def test_a_log_is_bounded_kept_from_other_sites_and_collected(world):
    logs, pilot = world.wms.pilot_logs, world.pilot()
    pilot.sync()
    with pytest.raises(NotFound, match="has sent none yet"):
        logs.read(OPERATOR, pilot.id)
    logs.save(AGENT_A, pilot.id, f"first {new_token('wmspilot_')}\n{'é' * 10**6}\nlast\n")
    logs.save(AGENT_A, pilot.id, "last\n")
    text = logs.read(AGENT_A, pilot.id)["Text"]
    assert text.startswith("first [token]\n") and text.endswith("last\n") and len(text) <= LOG_CHARACTERS
    logs.save(AGENT_A, pilot.id, "Killed\n")
    for act in (lambda: logs.read(AGENT_B, pilot.id), lambda: logs.save(AGENT_B, pilot.id, "x")):
        with pytest.raises(NotPermitted):
            act()
    world.now += KEPT_SECONDS + 1
    logs.collect()
    assert logs.read(OPERATOR, pilot.id)["Text"] == "Killed\n"
    world.wms.pilots.update(OPERATOR, [PilotUpdate(pilot.id, ended="gone")])
    logs.collect()
    with pytest.raises(NotFound, match="14 days"):
        logs.read(OPERATOR, pilot.id)
