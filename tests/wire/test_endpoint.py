import shlex

import pytest

from dirac_wms.wire.endpoint import Endpoint

ENDPOINT = Endpoint("https://[::1]:8642/wms/", "s3cret?>~", "AB" * 32)


@pytest.mark.parametrize("padding", ["", "x", "xy"])
def test_a_login_string_is_one_safe_word_that_holds_everything(padding):
    word = Endpoint(ENDPOINT.url, ENDPOINT.token + padding, ENDPOINT.fingerprint).login_string()
    assert shlex.quote(word) == word
    back = Endpoint.from_login_string(f" '{word[:30]}\n{word[30:]}'\n")
    assert (back.url, back.token) == ("https://[::1]:8642/wms", f"s3cret?>~{padding}")
    assert (back.host, back.port, back.path, back.fingerprint) == ("::1", 8642, "/wms", "ab" * 32)


def test_a_login_string_that_is_cut_anywhere_is_refused():
    word = ENDPOINT.login_string()
    for length in range(len(word)):
        with pytest.raises(ValueError, match=r"cut short|not a login string"):
            Endpoint.from_login_string(word[:length])


def test_the_token_stays_out_of_a_repr():
    assert "s3cret" not in f"{ENDPOINT} {ENDPOINT!r}"


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        (("host:8642", "s3cret"), "must look like"),
        (("https://host:port", "s3cret"), "malformed"),
        (("https://me:s3cret@host", "t"), "password"),
        (("https://host", "s3cret\r\nHeader: x"), "token"),
        (("https://host", "s3cret", "abc"), "64 hexadecimal"),
    ],
)
def test_a_malformed_part_is_named(parts, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        Endpoint(*parts)
    assert "s3cret" not in str(caught.value)
