import traceback
from urllib.parse import parse_qs, urlsplit

import pytest

from dirac_wms.core.errors import BadInput, Unavailable
from dirac_wms.storage.element import ElementSettings
from dirac_wms.storage.s3_keys import Keys, find_keys
from tests.storage.drivers import get, opened, put, request

VARIABLES = {"AWS_ACCESS_KEY_ID": "env-id", "AWS_SECRET_ACCESS_KEY": "env-key", "AWS_SESSION_TOKEN": "t"}


def s3_settings(**more):
    return ElementSettings(name="near", type="s3", url="s3://bucket", **more)


def test_where_keys_come_from(tmp_path):
    file = tmp_path / "credentials"
    file.write_text(
        "[default]\naws_access_key_id = file-id\naws_secret_access_key = 100%\n"
        "[other]\naws_access_key_id = other-id\naws_secret_access_key = other-key\n"
    )
    usual = {"AWS_SHARED_CREDENTIALS_FILE": str(file)}
    assert find_keys(s3_settings(access_key="a", secret_key="b"), VARIABLES) == Keys("a", "b")
    assert find_keys(s3_settings(credentials_file=str(file)), VARIABLES) == Keys("file-id", "100%")
    assert find_keys(s3_settings(profile="other"), VARIABLES | usual) == Keys("other-id", "other-key")
    assert find_keys(s3_settings(), VARIABLES | usual) == Keys("env-id", "env-key", "t")
    assert find_keys(s3_settings(), usual) == Keys("file-id", "100%")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "can't be read"), ("hidden", "not in the format"), ("[a]", "has none under")],
)
def test_without_keys_the_search_ends_in_a_refusal(tmp_path, content, cause):
    if content:
        (tmp_path / "file").write_text(content)
    with pytest.raises(BadInput, match=f"near: it has no keys, .*{cause}") as caught:
        find_keys(s3_settings(), {"AWS_SHARED_CREDENTIALS_FILE": f"{tmp_path}/file"})
    assert "hidden" not in caught.value.message


def test_half_a_pair_of_keys_is_refused():
    with pytest.raises(BadInput, match="together"):
        find_keys(s3_settings(access_key="a"), VARIABLES)


def test_keys_are_hidden():
    settings = s3_settings(access_key="hidden-id", secret_key="hidden-key", environment={"A": "hidden"})
    keys = find_keys(settings, {})
    assert "hidden" not in f"{settings} {[settings]} {keys}"
    assert keys.hide("hidden-id with hidden-key") == "*** with ***"


@pytest.mark.server
def test_a_presigned_url_allows_one_thing_for_an_hour(storage_servers, tmp_path):
    server = storage_servers("s3")
    element = opened(server.element("near"), tmp_path)
    put(element, "a", b"old", tmp_path)
    reading, writing = (element.place("a", write)["address"] for write in (False, True))
    for url in (reading, writing):
        assert parse_qs(urlsplit(url).query)["X-Amz-Expires"] == ["3600"]
        assert server.SECRET_KEY not in url
    assert request("PUT", reading, b"new")[0] == 403
    assert request("PUT", writing.replace("/a?", "/b?"), b"new")[0] == 403
    assert get(element, "a") == b"old"


@pytest.mark.server
@pytest.mark.parametrize(
    ("wrong", "cause"),
    [({"secret_key": "wrong-secret"}, "SignatureDoesNotMatch"), ({"url": "s3://none/a"}, "NoSuchBucket")],
)
def test_a_wrong_key_or_bucket_is_not_a_missing_file(storage_servers, tmp_path, wrong, cause):
    settings = storage_servers("s3").element("near", **wrong)
    with pytest.raises(Unavailable, match=cause) as caught:
        opened(settings, tmp_path).size("a")
    shown = "".join(traceback.format_exception(caught.value))
    assert settings["secret_key"] not in shown
    assert settings["access_key"] not in shown


@pytest.mark.server
def test_a_missing_certificate_is_not_a_missing_file(storage_servers, tmp_path):
    settings = storage_servers("gridftp").element("near")
    settings["environment"] |= {"X509_USER_PROXY": f"{tmp_path}/none", "HOME": str(tmp_path)}
    element = opened(settings, tmp_path)
    for call in (element.open, element.size, element.delete):
        with pytest.raises(Unavailable, match=r"credential|certificate"):
            call("a")
