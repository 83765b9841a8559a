import os

import pytest

from tests.support.cluster import Cluster, until


def start_site(cluster, *options, server=()):
    cluster.start_server("poll_seconds=0.2", *server)
    cluster.start_agent("--set", "ces.0.kill_grace_seconds=2", *options, slots=24)
    until(cluster.client.sites, "the agent to register")


@pytest.fixture(scope="module")
def _site(tmp_path_factory):
    """`here` is a plain agent, and `far` shares nothing and is used only by jobs that ask for it."""
    categories = 'job_categories={"tagged": "[Environment = {\\"A=1\\", \\"B=1\\"}; Priority = 3]"}'
    with Cluster(tmp_path_factory.mktemp("site")) as cluster:
        start_site(cluster, server=[categories])
        far = ("ces.0.shared_file_systems=[]", "ces.0.start=TARGET.Far =?= true")
        cluster.start_agent(*(word for item in far for word in ("--set", item)), site="far", slots=4)
        until(lambda: len(cluster.client.sites()) == 2, "the second agent to register")
        yield cluster


@pytest.fixture
def site(_site, tmp_path, monkeypatch):
    """This process is logged in to it, with a new current folder."""
    _site.work = tmp_path
    for name in {*_site.env, *os.environ}:
        if name.startswith(("DIRAC_WMS_", "XDG_")) or name == "HOME":
            monkeypatch.setenv(name, _site.env.get(name, ""))
    monkeypatch.chdir(tmp_path)
    return _site
