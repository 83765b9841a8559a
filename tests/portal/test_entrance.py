"""Who gets in, and what they reach."""

import json
import re
import time

import msgspec
import pytest

from dirac_wms.api.operations import OPERATIONS
from dirac_wms.api.portal.registry import every_page
from dirac_wms.services.common.settings import IssuerSettings
from dirac_wms.wire.endpoint import Endpoint
from tests.support.issuer import Issuer
from tests.support.portal import Site, Visitor
from tests.support.services import World

PAGES = [(page.verb, re.sub(r"\{\w+\}", "1", page.path), page.needs) for page in every_page()]
POSTS = [path for verb, path, _ in PAGES if verb == "POST"]


def is_in(visitor):
    return visitor.get("/jobs").path == "/jobs"


def call(visitor, token, name):
    return visitor.request("POST", f"/api/v1/{name}", "{}", {"Authorization": f"Bearer {token}"})


def test_no_page_opens_without_a_session(site):
    for verb, path, _ in PAGES:
        assert Visitor(site.port).request(verb, path).path.startswith("/sign-in"), path


def test_a_pages_script_is_told_that_there_is_no_session_and_gets_no_cookie(site):
    reply = Visitor(site.port).request("GET", "/jobs", headers={"X-Refresh": "1"})
    assert (reply.status, reply.headers["Set-Cookie"]) == (401, None)


def test_signing_in_leads_to_the_page_that_was_wanted_and_signing_out_ends_it(site):
    visitor = Visitor(site.port)
    form = visitor.get("/jobs", status="Held")
    before = dict(visitor.cookies)
    refused = visitor.press(form, "Sign in", token="wms_wrong")
    assert refused.messages == ["This server doesn't know the token"]
    assert "wms_wrong" not in refused.html
    page = visitor.press(refused, "Sign in", token=f" {site.token('ana')}\n")
    assert page.path == "/jobs?status=Held"
    during = dict(visitor.cookies)
    assert during != before
    assert visitor.press(page, "Sign out").path == "/sign-in"
    visitor.cookies = during
    assert not is_in(visitor)


def test_a_login_string_signs_in_and_a_pilots_token_does_not(site, world):
    visitor = Visitor(site.port)
    token = site.token("admin", "agent", sites=["A"])
    world.pilot()
    pilot = world.wms.pilots.create(world.wms.tokens.authenticate(token), "A", "ce", 0)
    assert visitor.sign_in(pilot["token"]).messages == ["A pilot's token can't sign in"]
    visitor.sign_in(Endpoint(site.url, site.token("ana")).login_string())
    assert is_in(visitor)


def test_a_link_survives_being_fetched_and_works_once(site):
    first, second = Visitor(site.port), Visitor(site.port)
    link = json.loads(call(first, site.token("ana"), "createPortalLink").body)
    address, _, code = link.partition("#")
    assert address == f"{site.url}/sign-in"
    assert second.get(f"/sign-in?token={code}").status == second.request("HEAD", "/sign-in").status == 200
    first.sign_in(link)
    assert "used or has expired" in second.sign_in(link).messages[0]
    assert (is_in(first), is_in(second)) == (True, False)


def test_revoking_the_token_signs_out(site, world, ana):
    assert is_in(ana)
    world.wms.tokens.revoke(1)
    assert not is_in(ana)


def test_the_cookie_is_for_the_portal_alone(ana):
    (secret,) = (value.partition(".")[0] for value in ana.cookies.values() if value.startswith("wmssession_"))
    assert (
        ana.request("POST", "/api/v1/whoAmI", "{}").status == ana.request("POST", "/RPC2", "").status == 401
    )
    assert call(ana, secret, "whoAmI").status == 401


def test_a_script_may_send_its_token_instead(site):
    headers = {"Authorization": f"Bearer {site.token('ana')}"}
    assert Visitor(site.port).request("GET", "/jobs", headers=headers).path == "/jobs"


def test_cookies_are_safe_and_tell_servers_apart(site, world):
    behind_tls = Site(world, "https://wms.example.org")
    plain, secure = (Visitor(each.port).get("/sign-in").headers["Set-Cookie"] for each in (site, behind_tls))
    behind_tls.close()
    assert re.fullmatch(r"dirac-wms-\w+-browser=\w+; Path=/; HttpOnly; SameSite=Lax", plain)
    assert re.fullmatch(r"__Host-dirac-wms-\w+-browser=\w+; Path=/; HttpOnly; SameSite=Lax; Secure", secure)
    assert plain.partition("=")[0] not in secure


def test_a_sessions_cookie_is_for_its_own_path_and_browser(site, ana):
    visitor, chosen = Visitor(site.port), f"/s/{'a' * 32}"
    visitor.base = chosen
    visitor.get("/sign-in")
    cookie = visitor.post("/sign-in", follow=False, token=site.token("bob")).headers["Set-Cookie"]
    assert re.fullmatch(r"dirac-wms-\w+=[\w.]+; Path=/s/[0-9a-f]{32}/; HttpOnly; SameSite=Lax", cookie)
    own = visitor.base
    assert own != chosen and is_in(visitor)
    for visitor.base in ("", chosen):
        assert not is_in(visitor)
    visitor.base = own
    visitor.cookies |= {name: value for name, value in ana.cookies.items() if name.endswith("-browser")}
    assert not is_in(visitor)


def test_every_form_needs_its_own_sessions_csrf_token(site, world, operator, ana):
    job = world.submit()
    operator.get("/jobs"), ana.get("/jobs")
    for path in [*POSTS, "/sign-out", "/sign-in"]:
        for csrf in ("", ana.csrf, "é"):
            fields = {"csrf": csrf, "ids": str(job), "sure": "1", "token": site.token("bob")}
            reply = (
                operator.upload(path, fields.items()) if path == "/submit" else operator.post(path, **fields)
            )
            assert (reply.status, "out of date" in reply.text) == (403, True), path
    elsewhere = {"Sec-Fetch-Site": "same-site"}
    assert operator.request("POST", "/jobs/hold", f"csrf={operator.csrf}&ids={job}", elsewhere).status == 403
    assert operator.get("/jobs/hold", ids=job, csrf=operator.csrf).status == 404
    assert world.state(job) == "Waiting"
    assert "root" in operator.get("/jobs").text


def test_redirects_stay_on_this_server(site, world, ana):
    cases = ["//localhost/", "/\\localhost", "http://localhost/", "/\t/localhost", "/\r\nX: 1"]
    for target in cases:
        ana.get("/jobs")
        held = ana.post("/jobs/hold", follow=False, ids=world.submit(), back=target)
        ana.get("/sign-in")
        entered = ana.post("/sign-in", follow=False, token=site.token("ana"), next=target)
        assert (held.headers["Location"], entered.headers["Location"]) == ("/jobs", "/")


@pytest.mark.parametrize(("role", "options"), [("user", {}), ("agent", {"sites": ["A"]})])
def test_no_route_or_link_goes_beyond_the_role(site, role, options):
    visitor = site.visitor("someone", role, **options)
    links = {href for _, href in visitor.get("/nothing").links}
    beyond = [(verb, path) for verb, path, needs in PAGES if role not in OPERATIONS.operations[needs].roles]
    assert beyond
    for verb, path in (page for page in beyond if page != ("GET", "/")):
        assert visitor.request(verb, path, f"csrf={visitor.csrf}").status == 403, path
        assert verb == "POST" or path not in links


def test_another_users_job_is_out_of_reach(site, world):
    job, bob = world.submit('Executable = "x"; JobName = "secret";'), site.visitor("bob")
    assert "secret" not in bob.get("/jobs").text
    paths = [
        path.replace("logs/1", "logs/stdout")
        for verb, path, _ in PAGES
        if verb == "GET" and "/jobs/1" in path
    ]
    for path in [*paths, "/jobs?owner=ana", "/jobs?parent=1", "/jobs?id=1", "/submit?like=1"]:
        assert bob.get(path).status == 403, path
    for path in (path for path in POSTS if path.startswith("/jobs")):
        reply = bob.post(path, ids=job, sure=1, Memory="1GB")
        assert reply.messages == ["Job 1 belongs to another user"], path
    assert "secret" not in bob.post("/jobs/kill", ids=job).text
    bob.post("/jobs/kill", scope="all", sure=1)
    assert world.states(job) == ["Ready", "Waiting"]


def test_an_issuers_token_keeps_its_scopes_and_its_end(tmp_path):
    with Issuer("wlcg") as issuer:
        settings = msgspec.convert(issuer.settings(owners={"ana": "ana"}), IssuerSettings)
        world = World(f"sqlite:///{tmp_path}/jobs.db", tmp_path, issuers=(settings,))
        world.now = time.time()
        job, site = world.submit(), Site(world)
        reader, token = Visitor(site.port), issuer.token({"scope": "compute.read"})
        reader.sign_in(json.loads(call(reader, token, "createPortalLink").body))
        for page in (reader.get("/jobs"), reader.get(f"/jobs/{job}")):
            assert (page.status, page.buttons[0], set(page.buttons[1:]) - {"Open", "Filter"}) == (
                200,
                "Sign out",
                set(),
            )
            assert not [href for _, href in page.links if href.startswith("/submit")]
        for path in POSTS:
            assert reader.post(path, ids=job, sure=1).status == 403, path
        direct = Visitor(site.port)
        direct.sign_in(token)
        assert is_in(direct)
        world.now = issuer.now + 1300
        assert (is_in(reader), is_in(direct)) == (False, False)
        site.close()


def test_pages_are_strict_and_static_files_are_kept_by_their_content(ana):
    page = ana.get("/jobs")
    policy = page.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy and "frame-ancestors 'none'" in policy
    assert (page.headers["Cache-Control"], page.headers["Referrer-Policy"]) == ("no-store", "no-referrer")
    urls = set(re.findall(r'"(/static/[^"]+)"', page.html))
    assert len(urls) == 5
    for url in urls:
        assert "immutable" in ana.get(url).headers["Cache-Control"]
    assert ana.get("/static/0ld/portal.css").headers["Cache-Control"] == "no-store"
    assert ana.get("/static/../app.py").status == 404


def test_a_message_shows_once_and_only_the_server_can_write_one(world, ana):
    ana.get("/jobs")
    ana.post("/jobs/hold", follow=False, ids=world.submit())
    sent = dict(ana.cookies)
    assert ana.request("GET", "/jobs", headers={"X-Refresh": "1"}).messages == []
    assert (ana.get("/jobs").messages, ana.get("/jobs").messages) == (["Held 1 job."], [])
    ana.cookies = {name: value + "0" * name.endswith("message") for name, value in sent.items()}
    assert ana.get("/jobs").messages == []
