import pytest

from dirac_wms.wire.errors import Busy, Refused, Unreachable, Untrusted
from dirac_wms.wire.retry import retrying


def run(outcomes, seconds, pauses):
    def action():
        outcome = next(outcomes)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    return retrying(action, seconds, longest_pause_seconds=2, sleep=pauses.append, clock=lambda: sum(pauses))


def test_pauses_grow_to_their_cap_and_vary():
    pauses = []
    assert run(iter([Unreachable()] * 30 + ["done"]), 1000, pauses) == "done"
    assert pauses[0] <= 0.1
    assert all(1 <= pause <= 2 for pause in pauses[5:])
    assert len(set(pauses[5:])) > 1


def test_it_gives_up_at_the_deadline():
    pauses = []
    with pytest.raises(Unreachable):
        run(iter(Unreachable, None), 10, pauses)
    assert sum(pauses) == pytest.approx(10)


@pytest.mark.parametrize("error", [Untrusted(), Refused(400, "bad_input", "no")])
def test_nothing_else_is_repeated(error):
    with pytest.raises(type(error)):
        run(iter([error, "done"]), 10, [])


def test_a_busy_server_is_given_the_time_it_asks_for_and_some_more():
    pauses = []
    assert run(iter([Busy("busy", 7)] * 30 + ["done"]), 1000, pauses) == "done"
    assert all(7 <= pause <= 14 for pause in pauses)
    assert len(set(pauses)) > 1


def test_it_gives_up_sooner_than_come_back_early():
    pauses = []
    with pytest.raises(Busy):
        run(iter([Busy("busy", 11), "done"]), 10, pauses)
    assert not pauses
