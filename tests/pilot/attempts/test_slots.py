from types import SimpleNamespace

from dirac_wms.pilot.attempts.slots import HeldAttempts, Slots


def test_only_an_owners_last_result_is_reported_at_once():
    held = HeldAttempts(Slots({"cores": 4, "memory_mb": 1000, "disk_mb": 1000, "gpus": 0}, []), lambda _: "")
    ana, ana_again, bob = (
        SimpleNamespace(id=(number, 1), job={"owner": owner, "cores": 1}, gpus=None)
        for number, owner in enumerate(("ana", "ana", "bob"))
    )
    for attempt in (ana, ana_again, bob):
        held.add(attempt)
    held.ended(ana)
    held.ended(bob)
    assert held.awaited == {bob.id}
    held.forget(bob.id)
    assert held.awaited == set()
