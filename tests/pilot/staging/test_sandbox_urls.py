"""URLs in an input sandbox, which have no checksum and no second place."""

from tests.pilot.scripted import shell


def test_a_url_that_is_not_there_is_the_jobs_fault_and_any_other_miss_may_be_the_sites(server, start):
    start(copy_commands={"root": ["sh", "-c", "echo '[3011] No such file'; exit 54", "{source}", "{target}"]})

    def fetch(url):
        place = {"element": "", "way": "command", "address": url}
        report = server.run(shell("true"), items=[{"name": url, "path": "f", "places": [place]}])
        return report["outcome"], report["message"].partition(": ")[2], report.get("faults")

    assert fetch("root://127.0.0.1//f") == ("lost", "it is not there", None)
    assert fetch("odd://me@127.0.0.1:1//a@b/f?authz=x") == (
        "unavailable",
        "this CE has no copy command for odd URLs",
        [{"source": "url:odd://127.0.0.1:1", "element": ""}],
    )
