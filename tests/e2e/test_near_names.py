"""A misspelt group, owner or site is pointed out, by every command that would take it in silence."""

import pytest

from tests.support.cluster import Cluster, until


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("near")) as cluster:
        cluster.start_server()
        cluster.start_agent(site="north")
        cluster.marta = cluster.client.create_token("marta", group="lhcb")
        cluster.client.create_token("student7", group="year2025")
        until(cluster.client.sites, "the agent to register")
        yield cluster


@pytest.mark.parametrize(
    ("command", "meant"),
    [
        ("shares set 2 --group lhbc", "lhcb"),
        ("shares set 2 --owner Marta", "marta"),
        ("limits set --group lhcbb --jobs 3", "lhcb"),
        ("token create bo --group lchb", "lhcb"),
        ("token create gate --role agent --site nroth", "north"),
        ("users add cy --group uesrs", "users"),
        ("policy set --site norht Start=true", "north"),
        ("policy set BannedUsers=bo,matra", "marta"),
        ("jobs --owner matra", "marta"),
        ("jobs --site nort", "north"),
        ("pilots --site nort", "north"),
        ("accounting --group lhcd", "lhcb"),
    ],
)
def test_the_near_name_is_pointed_out(known, command, meant):
    assert f"did you mean '{meant}'?" in known.cli(*command.split()).stderr


@pytest.mark.parametrize(
    "command", ["shares set 2 --group lhcb --owner marta", "token create student8 --group year2026"]
)
def test_known_and_numbered_names_pass_in_silence(known, command):
    assert known.cli(*command.split()).stderr == ""


def test_only_an_operator_is_told_of_owners(known):
    agent = {"DIRAC_WMS_TOKEN": known.client.create_token("keeper", role="agent", sites=["north"])}
    assert known.cli("policy", "set", "--site", "north", "BannedUsers=stduent7", env=agent).stderr == ""


def test_a_new_groups_folder_is_closed_to_others_and_the_operator_hears_what_it_holds(known):
    marta = {"DIRAC_WMS_TOKEN": known.marta}
    known.cli("data", "put", known.write("f", "x"), "/cms/early", env=marta)
    made = known.cli("token", "create", "zoe", "--group", "cms")
    assert "/cms/early" in made.stderr and len(made.stdout.split()) == 1
    assert "folder of the group cms" in known.cli("data", "put", "f", "/cms/late", env=marta, code=2).stderr
    heading, row = known.cli("data", "ls", "-l", "/cms", env=marta).stdout.splitlines()
    assert heading.endswith("Readers") and row.endswith("marta, group lhcb, operators")
