from hypothesis import given
from hypothesis import strategies as st

from dirac_wms.cli.display.tables import STATE_COLOURS, percentages, show_jobs, show_table, status_line
from dirac_wms.cli.display.text import printable
from dirac_wms.core.states import State


def test_percentages_put_the_furthest_first_and_never_round_to_all_or_none():
    assert percentages({"Waiting": 75, "Running": 2, "Outputready": 23, "Held": 0}) == (
        "23% Outputready, 2% Running, 75% Waiting"
    )
    assert percentages({"Outputready": 99_999, "Failed": 1}) == "99% Outputready, <1% Failed"
    assert percentages({}) == ""


def test_every_state_has_its_place():
    assert set(STATE_COLOURS) == set(State)


@given(st.text())
def test_no_text_can_steer_a_terminal(text):
    assert printable(text).isprintable()


def test_a_jobs_text_cant_forge_a_line_or_a_column(capsys):
    job = {"JobID": 1, "Status": "Held", "MinorStatus": "é\nJobID=2\x1b[2J", "Site": ""}
    assert status_line(job) == r"JobID=1 Status=Held; MinorStatus=é\nJobID=2\x1b[2J; Site=;"
    show_table(["A", "B"], [["x\ty", None]])
    assert capsys.readouterr().out == "A\tB\nx\\ty\t\n"


def test_status_names_the_stragglers(capsys):
    worst = [
        {"JobID": 7, "Site": "north", "Host": "wn\n3", "Seconds": 7300, "UsualSeconds": 610},
        {"JobID": 9, "Site": "south", "Host": "", "Seconds": 2400, "UsualSeconds": 45},
    ]
    job = {"JobID": 1, "Status": "Running", "MinorStatus": "", "Site": "", "SecondsLeft": 7300}
    show_jobs([job | {"Stragglers": {"Count": 5, "Worst": worst}}, job | {"Stragglers": None}], False, True)
    assert capsys.readouterr().out.splitlines()[1:6] == [
        "  About 2 hours left",
        r"  Straggler: subjob 7 has run for 2 hours on wn\n3 at north, and the usual time is 10 minutes",
        "  Straggler: subjob 9 has run for 40 minutes at south, and the usual time is 45 seconds",
        "  3 more stragglers",
        "JobID=1 Status=Running; MinorStatus=; Site=;",
    ]
