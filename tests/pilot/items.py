"""Builds what the server says of staged inputs."""

import base64
import hashlib
import io
import tarfile


def item(path, data, *places, **more):
    """With no places, the content rides in it."""
    where = {"places": list(places)} if places else {"data": base64.b64encode(data).decode()}
    facts = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    return {"name": f"/lfn/{path}", "path": path, "role": "data", "source": "file:1"} | facts | where | more


def place(way, address, element=None):
    return {"element": element or way, "way": way, "address": str(address)}


def tar(files, mode="w:gz"):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode=mode) as archive:
        for name, data in files.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return sink.getvalue()


def untar(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}


def parts(*jobs, first=0, from_merge=False):
    """A merge's items. Each input job is its files by name, with its logs as std.out and std.err."""
    items = []
    for number, files in enumerate(map(dict, jobs), first):
        folder, more = (
            f"inputs/{number}",
            {"part": number, "source": f"job:{number}", "from_merge": from_merge},
        )
        out, err = files.pop("std.out", b""), files.pop("std.err", b"")
        if files:
            items.append(item(folder, tar(files), archive=True, **more))
        items.append(item(f"{folder}/std.out", out, role="stdout", **more))
        items.append(item(f"{folder}/std.err", err, role="stderr", **more))
    return items
