import socket

import pytest

from dirac_wms.agents.batch.registry import BUILT_IN, open_system
from dirac_wms.agents.main import load_settings
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import BadInput
from tests.support.needs import ROOT

EXAMPLE = ROOT / "config/agent.yaml"


def load(config=None, overrides=(), site=None, ce=None, slots=None):
    return load_settings(config, overrides, site, ce, slots)


def test_nothing_at_all_gives_one_local_ce():
    settings = load()
    assert settings.site == socket.gethostname()
    assert [(ce.name, ce.type, ce.slots, ce.max_idle_seconds) for ce in settings.ces] == [
        ("local", "local", None, 1200)
    ]


def test_flags_win_over_overrides_and_those_over_the_file():
    settings = load(EXAMPLE, ["site=set", "ces.0.slots=9", "ces.0.gpus=2"], site="1.10", ce="LOCAL", slots=3)
    (ce,) = settings.ces
    assert (settings.site, ce.type, ce.slots, ce.gpus, ce.memory_mb) == ("1.10", "local", 3, 2, 8000)
    assert ce.attributes == {"HasGeant4": True, "Floor": 2}


@pytest.mark.parametrize("name", CeSettings.__struct_fields__)
def test_the_example_and_the_manual_have_every_setting(name):
    others = (ROOT / f"config/agent-{kind}.yaml" for kind in ("slurm", "direct"))
    assert f" {name}:" in "".join(path.read_text() for path in (EXAMPLE, *others))
    assert f"| `{name}` |" in (ROOT / "docs/reference/agent.md").read_text()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"ce": "condor"}, "unknown CE type 'condor'; the known types are: arc, .*local"),
        ({"overrides": ["ces.0.queue=short"]}, "`queue` is for batch systems"),
        ({"ce": "slurm", "overrides": ["ces.0.queue=a\nb"]}, "must be one line"),
        ({"overrides": ["ces=[{type: pbs, mode: direct, spool: ~nouser/x}]"]}, "`spool` .*~nouser"),
        (
            {"overrides": ["ces=[{type: pbs, mode: direct, account_map: ~nouser/x}]"]},
            "`account_map` .*~nouser",
        ),
        ({"overrides": [r'ces=[{type: pbs, mode: direct, spool: "a\0"}]']}, "`spool` .*NUL"),
        ({"overrides": [r'ces=[{type: pbs, environment: {A: "a\0"}}]']}, "`environment.A` .*NUL"),
        ({"slots": 0}, "--slots must be a positive"),
        ({"site": "a/b"}, "can't be called 'a/b'"),
        ({"site": ""}, "can't be called ''"),
        ({"overrides": ["ces.0.slot=1"]}, "the nearest is 'ces.0.slots'"),
        ({"overrides": ["ces.0.memory_mb=-1"]}, "memory_mb"),
        ({"overrides": ["ces=[]"]}, "no CE"),
        ({"overrides": ["ces=[{}, {}]"]}, "2 CEs are called 'local'"),
        ({"overrides": ["ces=[{name: a}, {name: b}]"], "slots": 1}, "there are several"),
        ({"config": ROOT / "absent.yaml"}, "can't read .*absent.yaml"),
    ],
)
def test_a_wrong_setting_is_named(given, cause):
    with pytest.raises(BadInput, match=cause):
        load(**given)


@pytest.mark.parametrize("kind", BUILT_IN)
def test_each_type_has_an_example_that_loads_and_a_row_in_the_manual(kind):
    ces = load(ROOT / f"config/agent-{kind}.yaml").ces
    assert kind in {open_system(ce).settings.type for ce in ces}
    assert f"(../../config/agent-{kind}.yaml)" in (ROOT / "docs/sites/clusters.md").read_text()


def test_another_package_can_add_a_type(tmp_path, monkeypatch):
    (tmp_path / "more-1.dist-info").mkdir()
    (tmp_path / "more-1.dist-info/METADATA").write_text("Name: more\nVersion: 1\n")
    points = "[dirac_wms.ces]\nmine = dirac_wms.agents.batch.grid:System\nodd = json:loads\n"
    (tmp_path / "more-1.dist-info/entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    assert (
        open_system(load(ce="mine", overrides=["ces.0.options.login_file=a"]).ces[0]).options.login_file
        == "a"
    )
    with pytest.raises(BadInput, match=r"CE mine: options: .*the nearest is 'login_file'"):
        open_system(load(ce="mine", overrides=["ces.0.options.login=a"]).ces[0])
    with pytest.raises(BadInput, match="is not a BatchSystem"):
        load(ce="odd")


def test_glidein_names_are_the_lifetime_settings_and_a_proxy_may_be_only_a_host():
    given = ["attributes={glidein_max_walltime: 900, GLIDEIN_Max_Idle: 5, Floor: 2}", "proxies=Squid,b:80"]
    (ce,) = load_settings(None, [f"ces.0.{item}" for item in given], None, None, None).ces
    assert (ce.lifetime_seconds, ce.max_idle_seconds, ce.attributes) == (900, 5, {"Floor": 2})
    assert ce.proxies == ["http://squid:3128", "http://b:80"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("{proxies: ['https://squid:3128']}", "must look like http://HOST:PORT"),
        ("{lifetime_seconds: 60, job_max_seconds: 60}", "would retire at once"),
        ("{attributes: {GLIDEIN_Max_Idle: soon}}", "whole number of seconds"),
    ],
)
def test_start_up_settings_that_cannot_work_are_refused(settings, cause):
    with pytest.raises(BadInput, match=cause):
        load_settings(None, [f"ces.0={settings}"], None, None, None)
