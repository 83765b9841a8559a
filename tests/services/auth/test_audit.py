import asyncio
import json
import threading

import pytest
import sqlalchemy as sa

from dirac_wms.api.operations import OPERATIONS
from dirac_wms.api.operations.table import AGENTS, USERS, Context, Effect, Table
from dirac_wms.core.errors import NotFound, Unavailable
from dirac_wms.core.identity import Caller, Role
from dirac_wms.db.tables.audit_tables import audit
from dirac_wms.services.auth.audit import redact
from dirac_wms.services.auth.tokens import new_token
from tests.support.cluster import until
from tests.support.services import ANA, OPERATOR, TRUE

AGENT = Caller(Role.AGENT, "lyon", sites=("A",), token_id=7)
LATER = Table()
gate = threading.Event()


@LATER.add(USERS | AGENTS, Effect.CHANGES)
def getaway(c: Context, site: str, secret: str = "") -> int:
    """An operation that is added later, and knows nothing of the audit trail."""
    gate.wait()
    return len(c.wms.audit.records())


def start(world, caller, name, **arguments):
    operation = Table(OPERATIONS, LATER).find(name, caller)
    context = Context(world.wms, None, None, caller, lambda: 0, None)
    return operation.run(context, operation.from_json(json.dumps(arguments).encode()))


def call(*details, **arguments):
    gate.set()
    return asyncio.run(start(*details, **arguments))


def test_an_operators_actions_are_recorded_and_nothing_else(world):
    job = call(world, OPERATOR, "submitJob", jdl=TRUE)
    call(world, OPERATOR, "getJobStatus", id=job)
    world.pilot()
    call(world, OPERATOR, "createPilot", site="A", ce="ce")
    call(world, ANA, "killJobs", ids=[world.submit()])
    assert world.wms.audit.records() == []

    call(world, OPERATOR, "holdJobs", ids=[job], reason="a new détecteur")
    token = call(world, OPERATOR, "createToken", owner="bob")
    with pytest.raises(NotFound):
        call(world, OPERATOR, "revokeToken", id=99)
    refused, created, held = world.wms.audit.records()
    assert (held["Owner"], held["TokenID"], held["Action"], held["Outcome"]) == (
        "root",
        1,
        "holdJobs",
        "done",
    )
    assert held["Arguments"] == {"ids": [job], "group": "", "reason": "a new détecteur"}
    assert held["Result"]["changed"] == 1
    assert (refused["Outcome"], refused["Result"]) == ("refused", "there is no token 99")
    assert created["Arguments"]["owner"] == "bob"
    assert token[4:] not in str(world.rows(audit))

    assert call(world, OPERATOR, "listAudit", action="holdJobs") == [held]
    assert call(world, OPERATOR, "listAudit", before=refused["EntryID"], limit=1) == [created]
    assert call(world, OPERATOR, "listAudit", owner="Root") == []
    world.now += 100
    assert [len(call(world, OPERATOR, "listAudit", lastSeconds=n)) for n in (50, 150)] == [0, 3]


def test_a_new_operation_is_recorded_before_it_acts(world):
    assert call(world, AGENT, "getaway", site="A", secret="hunter2") == 1
    (entry,) = world.wms.audit.records()
    assert (entry["Role"], entry["Arguments"]) == ("agent", {"site": "A", "secret": "(hidden)"})


def test_an_action_that_cannot_be_recorded_does_not_happen(world):
    job = world.submit()
    world.database.write(lambda tx: tx.execute(sa.schema.DropTable(audit)))
    with pytest.raises((Unavailable, sa.exc.ProgrammingError)):
        call(world, OPERATOR, "killJobs", ids=[job])
    assert world.state(job) == "Waiting"


def test_the_outcome_is_recorded_although_the_client_hangs_up(world):
    def outcomes():
        return [entry["Outcome"] for entry in world.wms.audit.records()]

    async def hang_up():
        gate.clear()
        request = asyncio.create_task(start(world, OPERATOR, "getaway", site="A"))
        assert await asyncio.to_thread(until, outcomes, "the entry") == ["unknown"]
        request.cancel()
        await asyncio.wait([request])
        gate.set()
        await asyncio.to_thread(until, lambda: outcomes() == ["done"], "the outcome")

    asyncio.run(hang_up())


def test_only_agents_calls_count_as_routine():
    routine = {name for name, op in OPERATIONS.operations.items() if op.effect is Effect.SERVES}
    assert {"pollDemand", "createPilot", "updatePilot", "updatePilots"} <= routine
    assert all(OPERATIONS.operations[name].roles == AGENTS for name in routine)


def test_the_sites_that_may_get_credentials_are_no_secret(world):
    call(world, OPERATOR, "setPolicy", changes={"CredentialSites": "A"})
    assert world.wms.audit.records()[0]["Arguments"]["changes"] == {"CredentialSites": "A"}


def test_secrets_are_hidden_wherever_they_are_and_bulk_is_cut():
    secrets = [new_token(), "eyJhbGciOiJFUzI1NiJ9.eyJzdWIiOiJhIn0.c2ln", "-----BEGIN PRIVATE KEY-----\nMIIE"]
    arguments = {
        "changes": {"Arguments": ["--with " + secret for secret in secrets], "ApiKey": "k"},
        "url": "mysql://wms:hunter2@db/x",
        "data": b"12345",
        "tokenId": 3,
    }
    assert redact(arguments) == {
        "changes": {"Arguments": ["--with (hidden)"] * 3, "ApiKey": "(hidden)"},
        "url": "mysql://(hidden)@db/x",
        "data": "(5 bytes)",
        "tokenId": 3,
    }
    assert redact(list(range(1_000_000)))[-2:] == [99, "... 999900 more"]
    assert len(json.dumps(redact([["x" * 100_000] * 1000] * 1000))) < 100_000
