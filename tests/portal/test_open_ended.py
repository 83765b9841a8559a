"""An open-ended campaign, as the portal, the command and the Python client show and close it."""

from dirac_wms.cli.main import main
from dirac_wms.client import Client
from tests.support.catalogue import Worker
from tests.support.services import TRUE


def test_each_shows_its_files_by_state_and_the_command_closes_it(
    world, site, ana, capsys, monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("DIRAC_WMS_URL", site.url)
    monkeypatch.setenv("DIRAC_WMS_TOKEN", site.token("ana"))
    parent = world.submit(TRUE + 'OpenEnded = true; InputData = "/raw/"; FilesPerJob = 2;')
    assert f"dirac-wms close {parent}" in ana.get(f"/jobs/{parent}").text
    for name in "abcdefghi":
        world.put(f"/raw/{name}")
    Worker(world).run(most=3, failing=[parent + 1])

    assert "1 waiting 2 being processed 4 done 2 failed" in " ".join(ana.get(f"/jobs/{parent}").text.split())
    assert main(["status", str(parent)]) == 0
    assert "  Files: 1 waiting, 2 being processed, 4 done, 2 failed\n" in capsys.readouterr().out
    assert main(["close", str(parent)]) == 0
    world.settle()
    with Client() as client:
        assert client.close_campaign(parent) == {"changed": 0, "refused": []}
        (record,) = client.status(parent)
    assert (record["Open"], record["Files"]) == (
        False,
        {"Waiting": 0, "Processing": 3, "Done": 4, "Failed": 2},
    )
