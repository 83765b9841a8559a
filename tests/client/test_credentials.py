import pytest

from dirac_wms.client.credentials import find_endpoint, save_login
from dirac_wms.core.errors import BadInput, NotAuthenticated
from dirac_wms.wire.endpoint import Endpoint

SAVED = Endpoint("https://saved.example:1", "saved", "a" * 64)


@pytest.fixture
def found_with(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    save_login(SAVED)

    def find(**variables):
        for name in ("URL", "TOKEN", "FINGERPRINT"):
            monkeypatch.setenv(f"DIRAC_WMS_{name}", variables.get(name, ""))
        return find_endpoint()

    return find


def test_variables_overrule_the_saved_login(found_with):
    assert found_with() == SAVED
    assert found_with(URL=SAVED.url + "/", TOKEN="mine\n") == Endpoint(SAVED.url, "mine", SAVED.fingerprint)
    assert found_with(URL="https://other.example", TOKEN="mine") == Endpoint("https://other.example", "mine")


def test_the_saved_token_never_goes_to_another_server(found_with):
    with pytest.raises(NotAuthenticated, match="DIRAC_WMS_TOKEN"):
        found_with(URL="https://other.example")


def test_a_damaged_login_and_a_bad_url_are_named(found_with, tmp_path):
    with pytest.raises(BadInput, match="https://HOST:PORT"):
        found_with(URL="other.example", TOKEN="mine")
    (tmp_path / "dirac-wms/login").write_bytes(b"\xff")
    with pytest.raises(BadInput, match="dirac-wms/login is damaged"):
        found_with()
