"""Opens an element from plain settings, and uses a place as a pilot would."""

import http.client
import os
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import pytest

from dirac_wms.storage.element import ElementSettings
from dirac_wms.storage.elements import open_elements

REMOTE_KINDS = [pytest.param(kind, marks=pytest.mark.server) for kind in ("s3", "xrootd", "gridftp")]


def opened(settings, folder):
    return open_elements([msgspec.convert(settings, ElementSettings)], folder / "own")[settings["name"]]


def put(element, path, data, folder):
    source = folder / "source"
    source.write_bytes(data)
    element.write(path, source)


def get(element, path):
    with element.open(path) as file:
        return file.read()


def request(method, url, body=None):
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=60)
    try:
        connection.request(method, f"{parts.path}?{parts.query}", body)
        reply = connection.getresponse()
        return reply.status, reply.read()
    finally:
        connection.close()


def pilot_upload(place, file, environment):
    if place["way"] == "folder":
        Path(place["address"]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, place["address"])
    elif place["way"] == "url":
        assert request("PUT", place["address"], file.read_bytes())[0] == 200
    else:
        _copy(place, file, environment, upload=True)


def pilot_download(place, file, environment):
    if place["way"] == "folder":
        shutil.copy(place["address"], file)
    elif place["way"] == "url":
        status, data = request("GET", place["address"])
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
