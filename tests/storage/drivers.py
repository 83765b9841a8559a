"""Opens an element from plain settings, and uses a place as a pilot would."""

import http.client
import os
import shutil
import ssl
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import pytest

from dirac_wms.storage.element import ElementSettings
from dirac_wms.storage.elements import open_elements

REMOTE_KINDS = [
    pytest.param(kind, marks=pytest.mark.server) for kind in ("s3", "xrootd", "gridftp", "webdav")
]


def opened(settings, folder):
    return open_elements([msgspec.convert(settings, ElementSettings)], folder / "own")[settings["name"]]


def put(element, path, data, folder):
    source = folder / "source"
    source.write_bytes(data)
    element.write(path, source)


def get(element, path):
    with element.open(path) as file:
        return file.read()


def request(method, url, body=None, token="", authorities=""):
    parts = urlsplit(url)
    if token:
        context = ssl.create_default_context(cadata=authorities)
        connection = http.client.HTTPSConnection(parts.netloc, timeout=60, context=context)
    else:
        connection = http.client.HTTPConnection(parts.netloc, timeout=60)
    try:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        connection.request(method, parts.path + (parts.query and f"?{parts.query}"), body, headers)
        reply = connection.getresponse()
        return reply.status, reply.read()
    finally:
        connection.close()


def pilot_upload(element, path, file, environment):
    place = element.place(path, True)
    if place["way"] == "folder":
        Path(place["address"]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, place["address"])
    elif place["way"] in ("url", "token"):
        assert request("PUT", place["address"], file.read_bytes(), **element.file_token(path, True))[0] == 200
    else:
        _copy(place, file, environment, upload=True)


def pilot_download(element, path, file, environment):
    place = element.place(path, False)
    if place["way"] == "folder":
        shutil.copy(place["address"], file)
    elif place["way"] in ("url", "token"):
        status, data = request("GET", place["address"], **element.file_token(path, False))
        assert status == 200
        file.write_bytes(data)
    else:
        _copy(place, file, environment, upload=False)


def _copy(place, file, environment, upload):
    assert place["way"] == "command"
    if place["address"].startswith("root://"):
        command, ends = ["xrdcp", "-f", "-s", "-p"], [str(file), place["address"]]
    else:
        command, ends = ["globus-url-copy", "-cd"], [file.as_uri(), place["address"]]
    subprocess.run(command + (ends if upload else ends[::-1]), env={**os.environ, **environment}, check=True)
