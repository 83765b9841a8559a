import json
import ssl
import threading

import jwt
import pytest

from dirac_wms.core.errors import BadInput, NotAuthenticated, Unavailable
from dirac_wms.core.identity import ALL_RIGHTS, Right, Role
from dirac_wms.core.settings import parse_settings
from dirac_wms.server.tls import own_identity
from dirac_wms.services.auth.sign_on import SignOn
from dirac_wms.services.common.settings import ServerSettings
from tests.support.cluster import setting, until
from tests.support.issuer import AUDIENCE, METADATA, Issuer
from tests.support.services import World

WLCG_ANY = "https://wlcg.cern.ch/jwt/v1/any"


def parse(*issuers):
    return parse_settings(ServerSettings, overrides=[setting("issuers", issuers)]).issuers


class Door:
    """Checks tokens by the issuer's clock."""

    def __init__(self, issuer, *others, **changes):
        self.sign_on = SignOn(parse(issuer.settings(**changes), *others), lambda: issuer.now)

    def __call__(self, token):
        if fetch := self.sign_on.prepare(token):
            fetch.result()
        return self.sign_on.verify(token).caller


@pytest.fixture
def issuer():
    with Issuer() as issuer:
        yield issuer


@pytest.mark.parametrize("algorithm", ["ES256", "RS256", "EdDSA"])
def test_a_signed_token_gives_a_user(issuer, algorithm):
    issuer.add_key("two", algorithm)
    door = Door(issuer)
    for named in (True, False):
        caller = door(issuer.token({"groups": ["/cms", "/atlas"]}, "two", named))
        assert (caller.role, caller.owner, caller.group) == (Role.USER, "ana@iam", "atlas")
    assert issuer.requests == [METADATA, "/keys"]


@pytest.mark.parametrize(
    ("profile", "claims", "group", "rights"),
    [
        ("oidc", {"aud": ["other", AUDIENCE], "scope": "openid", "nbf": None}, "guests", ALL_RIGHTS),
        ("oidc", {"scope": "compute.read"}, "guests", {Right.READ}),
        ("wlcg", {"aud": WLCG_ANY, "wlcg.ver": "1.7", "nbf": None}, "atlas", ALL_RIGHTS),
        (
            "wlcg",
            {"scope": "storage.read:/ compute.read compute.cancel"},
            "atlas",
            {Right.READ, Right.CANCEL},
        ),
        ("wlcg", {"scope": "compute.create", "wlcg.groups": None}, "guests", {Right.CREATE}),
        ("scitokens", {"aud": "ANY"}, "guests", ALL_RIGHTS),
        ("scitokens", {"ver": None, "scope": "read:/ condor:/READ"}, "guests", {Right.READ}),
    ],
)
def test_each_profile_gives_its_group_and_rights(issuer, profile, claims, group, rights):
    issuer.profile = profile
    caller = Door(issuer, any_audience=True)(issuer.token(claims))
    assert (caller.group, caller.rights) == (group, rights)


@pytest.mark.parametrize(
    ("profile", "claims", "cause"),
    [
        ("oidc", {"exp": 1_000_000_000}, "expired at 2001-09-09"),
        ("oidc", {"exp": None}, "lacks the claim exp"),
        ("oidc", {"exp": "soon"}, "malformed.*exp"),
        ("oidc", {"exp": 1e300}, "malformed.*exp"),
        ("oidc", {"exp": float("nan")}, "not a well-formed JWT"),
        ("oidc", {"nbf": 9_000_000_000}, "not valid before 2255"),
        ("oidc", {"aud": None}, "lacks the claim aud"),
        ("oidc", {"aud": AUDIENCE + ".evil"}, f"get one for '{AUDIENCE}'"),
        ("oidc", {"aud": ["ANY", WLCG_ANY]}, "audience"),
        ("oidc", {"iss": "https://other.example.org"}, "doesn't accept the issuer 'https://other"),
        ("oidc", {"iss": {}}, "doesn't accept the issuer"),
        ("oidc", {"sub": 7}, "lacks the claim sub"),
        ("oidc", {"sub": "x" * 300}, "sub is too long"),
        ("oidc", {"sub": "x" * 20_000}, "at most 16384 characters"),
        ("wlcg", {"wlcg.ver": None}, "lacks the claim wlcg.ver"),
        ("wlcg", {"wlcg.ver": "2.0"}, "only 1.x"),
        ("wlcg", {"jti": None}, "lacks the claim jti"),
        ("wlcg", {"aud": "ANY"}, "audience"),
        ("wlcg", {"aud": WLCG_ANY}, "needs `any_audience: true` .* issuer iam"),
        ("scitokens", {"aud": ["other", "ANY"]}, "needs `any_audience: true`"),
        ("wlcg", {"scope": "storage.read:/"}, "no scope for jobs"),
        ("wlcg", {"scope": "compute.create:/some"}, "no scope for jobs"),
        ("wlcg", {"wlcg.groups": ["/atlas/sub"]}, r"wlcg.groups \(/atlas/sub\) has no group"),
        ("scitokens", {"ver": "scitoken:3.0"}, "ver is 'scitoken:3.0'"),
        ("scitokens", {"nbf": None}, "lacks the claim nbf"),
        ("scitokens", {"scope": "read:/ write:/"}, "no scope for jobs"),
        ("scitokens", {"aud": WLCG_ANY}, "audience"),
    ],
)
def test_a_refusal_names_its_cause(issuer, profile, claims, cause):
    issuer.profile = profile
    with pytest.raises(NotAuthenticated, match=cause):
        Door(issuer)(issuer.token(claims))


@pytest.mark.parametrize(("profile", "word"), [("oidc", WLCG_ANY), ("wlcg", "ANY"), ("scitokens", WLCG_ANY)])
def test_any_audience_admits_only_the_profiles_own_word(issuer, profile, word):
    issuer.profile = profile
    with pytest.raises(NotAuthenticated, match=f"get one for '{AUDIENCE}'$"):
        Door(issuer, any_audience=True)(issuer.token({"aud": word}))


@pytest.mark.filterwarnings("ignore:.*RSA key")
def test_only_the_issuers_own_strong_key_signs(issuer):
    issuer.profile = "wlcg"
    issuer.add_key("weak", "RS256", bits=1024)
    door, good = Door(issuer), issuer.token()
    head, _, signature = good.split(".")
    with Issuer("wlcg") as other:
        forged = other.token({"iss": issuer.url})
    for token, cause in [
        (forged, "signature"),
        (f"{head}.{issuer.token({'sub': 'bob'}).split('.')[1]}.{signature}", "signature"),
        (jwt.encode(issuer.claims(), None, "none", {"kid": "one"}), "algorithm 'none'"),
        (jwt.encode(issuer.claims(), json.dumps(issuer.metadata())[1:], "HS256"), "algorithm 'HS256'"),
        (jwt.encode(issuer.claims(), issuer.keys["one"][1], "ES256", {"kid": "weak"}), "not one for ES256"),
        (issuer.token(key_id="weak"), "too weak"),
        (issuer.token(named=False), "lacks kid"),
        (issuer.token({"aud": WLCG_ANY}), "audience"),
        (issuer.token({"iss": issuer.url + "/"}), "the last slash counts"),
        ("a.b.c", "not a well-formed JWT"),
    ]:
        with pytest.raises(NotAuthenticated, match=cause):
            door(token)
    assert door(good).owner == "ana@iam"


def test_two_issuers_users_stay_apart_unless_the_settings_join_them(issuer):
    with Issuer() as other:
        door = Door(issuer, other.settings(name="lab", owners={"u17": "ana"}))
        subjects = ("ana", "ana@lab", "u17", "http://cilogon.org/7", "http%3A")
        assert [door(issuer.token({"sub": subject})).owner for subject in subjects] == [
            "ana@iam",
            "ana@lab@iam",
            "u17@iam",
            "http%3A%2F%2Fcilogon.org%2F7@iam",
            "http%253A@iam",
        ]
        assert [door(other.token({"sub": subject})).owner for subject in ("ana", "u17")] == ["ana@lab", "ana"]


def test_an_address_names_the_owner_only_once_verified(issuer):
    door = Door(issuer, owner_claim="email")
    assert door(issuer.token({"email": "a@b.org", "email_verified": True})).owner == "a@b.org@iam"
    with pytest.raises(NotAuthenticated, match="isn't verified"):
        door(issuer.token({"email": "a@b.org"}))


def test_a_local_operators_name_is_not_given_out_by_accident(issuer, tmp_path):
    issuers = parse(issuer.settings(owners={"u1": "root"}))
    tokens = World(f"sqlite:///{tmp_path}/jobs.db", tmp_path, issuers=issuers).wms.tokens
    for owner in ("root", "ana@iam"):
        tokens.create(owner, Role.OPERATOR, "users")
    tokens.prepare(issuer.token()).result()
    with pytest.raises(NotAuthenticated, match="ana@iam is the name of an operator"):
        tokens.authenticate(issuer.token())
    listed = tokens.authenticate(issuer.token({"sub": "u1"}))
    assert (listed.owner, listed.role) == ("root", Role.USER)


def test_keys_rotate_and_unknown_ones_do_not_flood_the_issuer(issuer):
    door = Door(issuer)
    old = issuer.token({"exp": issuer.now + 90_000})
    door(old)
    issuer.add_key("two")
    for _ in range(5):
        with pytest.raises(NotAuthenticated, match="publishes no signing key 'two'"):
            door(issuer.token(key_id="two"))
    assert issuer.requests.count("/keys") == 1
    issuer.now += 11
    assert door(issuer.token(key_id="two")).owner == door(old).owner

    del issuer.keys["one"]
    issuer.now += 7 * 3600
    with pytest.raises(NotAuthenticated, match="publishes no signing key 'one'"):
        door(old)
    assert issuer.requests.count("/keys") == 3


def test_cached_keys_outlast_an_outage_for_four_days(issuer):
    door = Door(issuer)
    door(issuer.token())
    issuer.answering.clear()
    issuer.pages[METADATA] = 500
    issuer.now += 2 * 3600
    assert door.sign_on.prepare(issuer.token()) is None
    assert door(issuer.token()).owner == "ana@iam"
    until(lambda: len(issuer.requests) == 3, "the refresh")
    issuer.answering.set()
    issuer.now += 3 * 86400
    assert door(issuer.token()).owner == "ana@iam"
    issuer.now += 2 * 86400
    with pytest.raises(Unavailable, match="status 500"):
        door(issuer.token())
    until(lambda: not any(thread.name == "issuer" for thread in threading.enumerate()), "the fetches")
    issuer.pages.clear()
    issuer.now += 100
    assert door(issuer.token()).owner == "ana@iam"


@pytest.mark.parametrize(
    ("path", "page", "cause"),
    [
        ("/keys", b"<html>", "/keys can't be read"),
        ("/keys", b" " * 2_000_000, "larger than 1 MB"),
        ("/keys", "/keys", "status 302"),
        (METADATA, {"issuer": "https://else", "jwks_uri": ""}, "calls itself 'https://else'"),
    ],
    ids=["junk", "huge", "loop", "renamed"],
)
def test_a_broken_issuer_is_named(issuer, path, page, cause):
    issuer.pages[path] = page
    with pytest.raises(Unavailable, match=f"issuer iam can't be fetched: .*{cause}"):
        Door(issuer)(issuer.token())


def test_an_issuer_with_a_path_may_put_it_last():
    with Issuer(path="/vo/") as issuer:
        issuer.pages = {f"/vo{METADATA}": 404, f"{METADATA}/vo": issuer.metadata()}
        assert Door(issuer)(issuer.token()).owner == "ana@iam"


def test_https_is_verified_and_never_left(issuer, tmp_path):
    own_identity(tmp_path, ["127.0.0.1"])
    tls, ca_file = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), str(tmp_path / "tls.crt")
    tls.load_cert_chain(ca_file, tmp_path / "tls.key")
    with Issuer(tls=tls) as secure:
        assert Door(secure, ca_file=ca_file)(secure.token()).owner == "ana@iam"
        with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
            Door(secure)(secure.token())
        plain = f"{issuer.url}/keys"
        for pages in ({"/keys": plain}, {METADATA: {"issuer": secure.url, "jwks_uri": plain}}):
            secure.pages = pages
            with pytest.raises(Unavailable, match=r"status 302|is not https"):
                Door(secure, ca_file=ca_file)(secure.token())
    assert issuer.requests == []


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"url": "http://iam.example.org"}, "http is only for loopback"),
        ({"url": "https://me:pw@iam.example.org"}, "must look like https://HOST"),
        ({"name": "cern.ch"}, "letters, digits"),
        ({"audiences": []}, "needs `audiences`"),
        ({"groups": {}, "default_group": ""}, "admits nobody"),
        ({"groups": {"/a": "/a"}}, "the group '/a'"),
        ({"audience": "x"}, "the nearest is 'issuers.0.audiences'"),
        ({"ca_file": "/absent"}, "/absent, can't be read"),
        ({"name": "lab"}, "two issuers have the name lab"),
    ],
)
def test_wrong_settings_are_refused_by_name(issuer, changes, cause):
    with pytest.raises(BadInput, match=cause):
        Door(issuer, issuer.settings(name="lab", url=f"{issuer.url}/lab"), **changes)
