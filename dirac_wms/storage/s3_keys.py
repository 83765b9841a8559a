"""Finds an S3 element's keys.

The AWS library's own search ends at a cloud metadata address, so it is always handed keys and never searches.
"""

import configparser
import os
from collections.abc import Mapping
from dataclasses import dataclass

from dirac_wms.storage.element import ElementSettings, misconfigured


@dataclass(frozen=True, repr=False)
class Keys:
    access: str
    secret: str
    token: str = ""

    def hide(self, text: str) -> str:
        for value in sorted(filter(None, (self.access, self.secret, self.token)), key=len, reverse=True):
            text = text.replace(value, "***")
        return text


def find_keys(settings: ElementSettings, environment: Mapping[str, str]) -> Keys:
    """From the settings, the file or profile that they name, the variables, or the default file, in order."""
    if settings.access_key or settings.secret_key:
        if not (settings.access_key and settings.secret_key):
            raise misconfigured(settings, "access_key and secret_key must be set together")
        return Keys(settings.access_key, settings.secret_key)
    if not (settings.credentials_file or settings.profile) and (keys := _keys_in(environment)):
        return keys
    path = settings.credentials_file or environment.get("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials"
    profile = settings.profile or environment.get("AWS_PROFILE") or "default"
    parser = configparser.ConfigParser(interpolation=None)
    cause = f"has none under [{profile}]"
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            parser.read_file(file)
    except OSError as error:
        cause = f"can't be read ({error.strerror})"
    except (configparser.Error, UnicodeDecodeError):
        # The parser's message would quote a line of the file.
        cause = "is not in the format of AWS credentials"
    else:
        if profile in parser and (keys := _keys_in({k.upper(): v for k, v in parser[profile].items()})):
            return keys
    raise misconfigured(
        settings,
        f"it has no keys, and {path} {cause}. Set access_key and secret_key, or credentials_file, "
        "or the variables AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    )


def _keys_in(values: Mapping[str, str]) -> Keys | None:
    access, secret = values.get("AWS_ACCESS_KEY_ID"), values.get("AWS_SECRET_ACCESS_KEY")
    return Keys(access, secret, values.get("AWS_SESSION_TOKEN", "")) if access and secret else None
