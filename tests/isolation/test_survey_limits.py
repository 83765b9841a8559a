"""What a survey does with a folder that the site names, when it is too large to show entry by entry."""

import math
import os

import pytest

from dirac_wms.pilot.isolation import folder_reader, survey, view
from dirac_wms.pilot.isolation.rules import COVER, READ, SOFTWARE, UNSEARCHED, kind_at
from tests.pilot.scripted import until

NAMES = ["small/0", "small/key", "large/0", "large/key"]


@pytest.fixture
def top(tmp_path, monkeypatch):
    """A folder of the account's, with more than the budgets allow."""
    top = tmp_path.resolve() / "top"
    for name, count in {"small": 1, "large": 501}.items():
        (top / name).mkdir(parents=True)
        for number in (*range(count), "key"):
            (top / name / str(number)).touch()
    for path in (top, *top.rglob("*")):
        path.chmod(0o600 if path.name == "key" else 0o755)
    monkeypatch.setattr(folder_reader, "_BUDGETS", dict.fromkeys(folder_reader._BUDGETS, 500))
    monkeypatch.setattr(folder_reader, "_LONGEST_SECONDS", math.inf)
    return top


@pytest.fixture
def surveyor(top, monkeypatch):
    def surveyor(kind, file_system):
        monkeypatch.setattr(survey, "mount_table", lambda: {"/": ("ext4", []), str(top): (file_system, [])})
        given = [*((f"/{name}", COVER) for name in os.listdir("/")), (str(top), kind)]
        start = {"given": given, "shared": [], "neighbourhood": "/", "homes": [], "leads": [], "names": []}
        start |= {"personal_group": -1, "grants_entries": True}
        return view.Surveyor(lambda arguments: survey.survey(False, **arguments), start)

    return surveyor


def shown(surveyor, top, names=NAMES):
    rules = surveyor.current().rules
    return [name for name in names if kind_at(f"{top}/{name}", rules) == READ]


@pytest.mark.parametrize("kind", [READ, SOFTWARE])
def test_on_a_local_disk_it_is_searched_to_its_end(surveyor, top, kind):
    assert shown(surveyor(kind, "ext4"), top) == ["small/0", "large/0"]


def test_on_a_network_what_is_left_is_hidden_and_named(surveyor, top, caplog):
    assert shown(surveyor(READ, "nfs"), top) == ["small/0"]
    assert f"can't read {top}/large, where" in caplog.text and "bind_unsearched" in caplog.text


def test_software_stays_in_view(surveyor, top):
    assert shown(surveyor(SOFTWARE, "nfs"), top, NAMES[:3]) == ["small/0", "large/0"]


def test_the_site_can_have_all_of_it_shown(surveyor, top):
    assert shown(surveyor(UNSEARCHED, "nfs"), top) == NAMES


def test_a_new_private_file_brings_a_new_survey(surveyor, top, monkeypatch):
    monkeypatch.setattr(view, "_YOUNGEST_SECONDS", math.inf)
    (top / "large/key").unlink()
    kept = surveyor(READ, "ext4")
    assert shown(kept, top, ["large/key"])
    stamp = (top / "large").stat().st_ctime_ns
    until(lambda: (top / "large").touch() or (top / "large").stat().st_ctime_ns != stamp)
    (top / "large/key").touch(0o600)
    until(lambda: not shown(kept, top, ["large/key"]))
