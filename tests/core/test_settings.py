import msgspec
import pytest

from dirac_wms.core.errors import BadInput
from dirac_wms.core.settings import parse_settings


class Ce(msgspec.Struct):
    name: str = ""
    slots: int = 1
    tags: list[str] = []
    attributes: dict[str, bool | int | float | str] = {}


class Settings(msgspec.Struct):
    site: str = ""
    lease_seconds: float = 1
    tls: bool = False
    ces: list[Ce] = []


CLEAN = "site: Zürich\nlease_seconds: 5\ntls: yes\nces:\n  - name: a\n    tags: [x, y]\n"


def parse(text="", *overrides):
    return parse_settings(Settings, text if isinstance(text, bytes) else text.encode(), "f.yaml", overrides)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("latin-1"),
        CLEAN.replace(": ", ":\N{NO-BREAK SPACE}"),
        CLEAN.replace("lease_seconds", "Lease-Seconds").replace("yes", "TRUE"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(saved):
    assert parse(saved) == Settings("Zürich", 5, True, [Ce("a", tags=["x", "y"])])


@pytest.mark.parametrize("name", ["NO", "1.10", "2026-01-01", "0x10"])
def test_the_schema_decides_what_is_text(name):
    assert parse(f"site: {name}").site == parse("", f"site={name}").site == name


def test_overrides_win_and_reach_into_lists():
    settings = parse(
        CLEAN, "lease_seconds=0.5", "ces.0.slots=3", "ces.1.tags=p, q", "ces.1.attributes.Speed=7"
    )
    assert settings.lease_seconds == 0.5
    assert settings.ces == [Ce("a", 3, ["x", "y"]), Ce(tags=["p", "q"], attributes={"Speed": 7})]


BOMB = "ces:\n- attributes:\n    a0: &a0 [x]\n" + "".join(
    f"    a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 40)
)


@pytest.mark.parametrize(
    ("text", "overrides", "words"),
    [
        ("lease_secs: 1", [], "f.yaml: unknown setting 'lease_secs'; the nearest is 'lease_seconds'"),
        ("", ["ces.0.slot=1"], "nearest is 'ces.0.slots'"),
        ("", ["tls"], "KEY=VALUE"),
        ("", ["ces.5.slots=1"], "no part '5'"),
        ("lease_seconds: soon", [], "lease_seconds"),
        ("site: a\nsite: b", [], "f.yaml:2:1: 'site' is set twice"),
        ("site: [a", [], "f.yaml:1:"),
        ("- a", [], "name: value"),
        ("[" * 5000, [], "nested too deeply"),
        ("#" * 2_000_000, [], "at most 1 MB"),
        (BOMB, [], "attributes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_setting_is_named(text, overrides, words):
    with pytest.raises(BadInput, match=words):
        parse(text, *overrides)
