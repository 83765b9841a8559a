"""Connections that keep a real server waiting are dropped, and those that move or are held are not."""

import contextlib
import hashlib
import json
import time

import pytest

from tests.support.cluster import Cluster, setting, until
from tests.support.sockets import Sockets, reply_to

pytestmark = pytest.mark.e2e
LIMITS = {"header_seconds": 2, "idle_seconds": 2, "stall_seconds": 2}
CONTENT = bytes(range(256)) * 48 * 1024
STEP = 24 * 1024


@pytest.mark.parametrize("tls", [False, True])
def test_only_the_stalled_are_dropped(tmp_path, tls):
    with Cluster(tmp_path) as cluster:
        cluster.start_server(setting("overload", LIMITS), f"tls={tls}")
        (cluster.work / "big").write_bytes(CONTENT)
        cluster.client.put_data(cluster.work / "big", "/big")
        job = cluster.client.session.call("submitJob", jdl='Executable = "/bin/true";')
        cluster.client.session.connection.close()
        token, put = cluster.endpoint.token, f"PUT /api/v1/sandboxes/{hashlib.sha256(CONTENT).hexdigest()}"
        with Sockets(cluster) as sockets:
            held = sockets.post(token, "waitJobs", ids=[job], timeoutSeconds=60)
            sockets.open(shake_hands=False)
            sockets.open(shake_hands=False).sendall(b"\x16\x03\x01\x02\x00\x01")  # half a TLS greeting
            drip_headers = sockets.open()
            drip_headers.sendall(b"GET / HTTP/1.1\r\nX: ")
            sockets.begin(token, put, f"Content-Length: {len(CONTENT)}", body=b"x")
            sockets.begin("no-such-token", "POST /api/v1/whoAmI", "Content-Length: 100")
            drip_body = sockets.begin(token, "POST /api/v1/whoAmI", "Content-Length: 100000")
            reply_to(sockets.post(token, "whoAmI")).read()
            sockets.begin(token, "GET /api/v1/data?name=/big")
            upload = sockets.begin(token, put, f"Content-Length: {len(CONTENT)}")
            download = reply_to(sockets.begin(token, "GET /api/v1/data?name=/big"))
            read, wanted = [], {"headers": 3, "body": 3, "idle": 1, "reply": 1}

            def step():
                upload.sendall(CONTENT[len(read) * STEP :][:STEP])
                read.append(download.read(STEP))
                for sock in (drip_headers, drip_body):
                    with contextlib.suppress(OSError):
                        sock.sendall(b" ")
                time.sleep(0.05)

            def dropped(cause):
                step()
                return sockets.metric("connections_dropped_total", cause=cause)

            until(lambda: all(dropped(cause) >= count for cause, count in wanted.items()), "the time-outs")
            assert {cause: dropped(cause) for cause in wanted} == wanted
            upload.sendall(CONTENT[len(read) * STEP :])
            assert b"".join(read) + download.read() == CONTENT
            assert reply_to(upload).status == 200
            cluster.client.session.call("killJob", id=job)
            assert json.load(reply_to(held))["final"]
        assert "Traceback" not in cluster.logs()
