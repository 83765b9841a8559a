"""What counts as fetching a job's output, by each way in."""

import asyncio
import http.client
import os
import threading
import xmlrpc.client

import pytest

from dirac_wms.api.http import request
from dirac_wms.client import Client
from dirac_wms.core.errors import NotFound, WmsError
from dirac_wms.services.sandboxes import outputs
from tests.client.conftest import Heard
from tests.support.archive import DAY, jump
from tests.support.cluster import until
from tests.support.portal import archive
from tests.support.services import inline


def ended(world, output=None, stdout=b""):
    job, pilot, files = world.submit(), world.pilot(), {"stdout": inline(stdout)}
    pilot.take()
    if output:
        claim = pilot.claim(job)
        sha256 = world.upload(output, lambda up: world.wms.transfers.keep_upload(claim, "output", up))
        files["output"] = {"sha256": sha256}
    pilot.end(job, files=files)
    return job


@pytest.fixture
def client(site):
    with Client(site.url, site.token("ana")) as client:
        yield client


def is_fetched(client, job):
    return "OutputExpires" in client.status(job)[0]


def test_looking_is_not_fetching_and_output_is(world, client, ana, tmp_path):
    job = ended(world, archive({"a": b"1"}), b"log")
    client.session.call("getJobOutputs", ids=[job])
    assert (client.log(job), client.job(job).files()) == (b"log", ["a"])
    assert "Kept until it has been fetched" in ana.get(f"/jobs/{job}").text
    assert not is_fetched(client, job)
    client.output(job, tmp_path / "out")
    assert "Fetched, and kept until 2027-02-14" in ana.get(f"/jobs/{job}").text


def test_output_that_could_not_be_unpacked_is_not_fetched(world, client, tmp_path):
    good, bad = ended(world, stdout=b"log"), ended(world, b"no archive")
    with pytest.raises(WmsError, match="can't be unpacked"):
        client.output([good, bad], tmp_path / "out")
    assert (is_fetched(client, good), is_fetched(client, bad)) == (True, False)


@pytest.mark.parametrize("names", ["a", "ab"])
def test_reading_one_file_counts_if_there_is_no_other(world, client, ana, names):
    read, clicked = (ended(world, archive(dict.fromkeys(names, b"1"))) for _ in range(2))
    assert ana.get(f"/jobs/{clicked}/output?name=a").body == client.job(read).read("a") == b"1"
    if names == "a":
        until(lambda: is_fetched(client, clicked), "the download to be noted")
    assert is_fetched(client, read) == is_fetched(client, clicked) == (names == "a")


def test_whole_downloads_count(world, site, client, ana):
    bundled, log, printed, called = (ended(world, stdout=b"log") for _ in range(4))
    ana.get(f"/jobs/{bundled}/output.tar.gz")
    ana.get(f"/jobs/{log}/logs/stdout")
    client.job(printed).stdout()
    headers = [("Authorization", f"Bearer {site.token('ana')}")]
    with xmlrpc.client.ServerProxy(f"{site.url}/RPC2", headers=headers) as proxy:
        proxy.getJobFile(called, "stdout")
    until(lambda: all(is_fetched(client, job) for job in (bundled, log, printed, called)), "all to be noted")


def test_a_download_that_breaks_off_does_not_count(world, site, client):
    job = ended(world, os.urandom(32 * 1024 * 1024))

    def download(size):
        connection = http.client.HTTPConnection("127.0.0.1", site.port)
        headers = {"Authorization": f"Bearer {site.token('ana')}"}
        connection.request("GET", f"/api/v1/jobs/{job}/files/output", headers=headers)
        with connection.getresponse() as response:
            response.read(size)
        connection.close()

    download(1000)
    assert not is_fetched(client, job)
    download(None)
    until(lambda: is_fetched(client, job), "the download to be noted")


def test_output_says_so_when_some_or_all_of_it_has_expired(world, site, tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "_JOBS_A_PAGE", 1)
    jobs, heard = [ended(world, stdout=b"log") for _ in range(2)], Heard()
    with Client(site.url, site.token("ana"), listener=heard) as client:
        client.output(jobs[0], tmp_path / "first")
        jump(world, 30 * DAY)
        assert [bool(each["Folder"]) for each in client.output(jobs, tmp_path / "both")] == [False, True]
        assert heard.warnings == ["the output of 1 of these jobs is no longer kept"]
        jump(world, 30 * DAY)
        with pytest.raises(NotFound, match="no longer kept"):
            client.output(jobs, tmp_path / "none")


def test_a_whole_download_counts_though_its_client_has_gone_before_a_thread_is_free(
    world, site, client, monkeypatch
):
    job, is_gone = ended(world, os.urandom(100_000)), threading.Event()
    on_storage, abandon, sent = request.on_storage, request.Exchange.abandon, []

    async def late(work, *arguments):
        while sum(sent) >= 100_000 and not is_gone.is_set():
            await asyncio.sleep(0.01)
        sent.append(len((chunk := await on_storage(work, *arguments)) or b""))
        return chunk

    monkeypatch.setattr(request, "on_storage", late)
    monkeypatch.setattr(request.Exchange, "abandon", lambda self: (abandon(self), sent and is_gone.set()))
    connection = http.client.HTTPConnection("127.0.0.1", site.port)
    headers = {"Authorization": f"Bearer {site.token('ana')}"}
    connection.request("GET", f"/api/v1/jobs/{job}/files/output", headers=headers)
    connection.getresponse().read()
    connection.close()
    until(lambda: is_fetched(client, job), "the download to be noted")
