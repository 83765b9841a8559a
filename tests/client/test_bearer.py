import os

import pytest

from dirac_wms.client.credentials import find_endpoint
from dirac_wms.core.errors import BadInput, NotAuthenticated


@pytest.fixture(autouse=True)
def usual(tmp_path, monkeypatch):
    for name in ("BEARER_TOKEN", "BEARER_TOKEN_FILE", "DIRAC_WMS_TOKEN", "DIRAC_WMS_FINGERPRINT"):
        monkeypatch.delenv(name, raising=False)
    for name in ("XDG_RUNTIME_DIR", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("DIRAC_WMS_URL", "https://wms.example.org")
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("dirac_wms.core.bearer_token._LAST_RESORT", str(tmp_path / "tmp"))
    return tmp_path / f"bt_u{os.geteuid()}"


def test_the_places_are_tried_in_order_and_our_own_token_wins(usual, tmp_path, monkeypatch):
    with pytest.raises(NotAuthenticated, match="no issuer's token is in BEARER_TOKEN"):
        find_endpoint()
    usual.write_text("usual\n")
    (named := tmp_path / "named").write_text("\n")
    monkeypatch.setenv("BEARER_TOKEN_FILE", str(named))
    monkeypatch.setenv("BEARER_TOKEN", " ")
    assert find_endpoint().token == "usual"
    named.write_bytes(b"\xef\xbb\xbf named\r\n")
    assert find_endpoint().token == "named"
    monkeypatch.setenv("BEARER_TOKEN", "a.b.c")
    assert find_endpoint().token == "a.b.c"
    monkeypatch.setenv("DIRAC_WMS_TOKEN", "ours")
    assert find_endpoint().token == "ours"


def test_an_empty_or_missing_file_in_the_runtime_folder_leads_on_to_tmp(usual, tmp_path):
    (tmp_path / "tmp" / usual.name).write_text("last\n")
    assert find_endpoint().token == "last"
    usual.write_text(" \f\n\r\t\v")
    assert find_endpoint().token == "last"
    for invalid in ("two words", "token\x1c", "\xa0"):
        usual.write_text(invalid)
        with pytest.raises(BadInput, match="other than one bearer token"):
            find_endpoint()


def test_a_renewed_token_is_picked_up(usual):
    usual.write_text("first")
    endpoint = find_endpoint()
    usual.write_text("")
    assert endpoint.token == "first"
    usual.write_text("second")
    assert endpoint.token == "second"


def test_it_is_neither_sent_in_the_clear_nor_taken_from_a_strangers_file(usual, monkeypatch):
    usual.write_text("two words")
    with pytest.raises(BadInput, match="other than one bearer token"):
        find_endpoint()
    usual.write_text("token")
    monkeypatch.setenv("DIRAC_WMS_URL", "http://wms.example.org")
    with pytest.raises(BadInput, match="isn't sent unencrypted"):
        find_endpoint()
    usual.chmod(0o666)
    with pytest.raises(BadInput, match="another user can write it"):
        find_endpoint()
    usual.unlink()
    os.mkfifo(usual)
    with pytest.raises(BadInput, match="not a plain file"):
        find_endpoint()
