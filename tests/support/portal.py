"""The portal over plain HTTP, in this process and on a World's services, clock and scripted pilots.

ana = site.visitor("ana")
page = ana.get("/jobs")
page = ana.press(page, "Kill", ids=["1"])
"""

import asyncio
import html
import http.client
import io
import re
import tarfile
import threading
from functools import partial
from html.parser import HTMLParser
from unittest import mock
from urllib.parse import urlencode

from twisted.internet.asyncioreactor import AsyncioSelectorReactor

from dirac_wms.api.http.connections import Connections, HttpFactory
from dirac_wms.api.http.request import Exchange
from dirac_wms.api.http.threads import RequestThreads
from dirac_wms.api.http.tls_channel import TlsChannel
from dirac_wms.api.operations.table import Address
from dirac_wms.api.routes import Routes
from dirac_wms.core.identity import Role
from dirac_wms.server.tls import Certificates
from dirac_wms.wire.tar_writing import compressed, file_entry


def archive(files):
    """A tar.gz file of these bytes by name, as a pilot sends output."""
    return b"".join(
        compressed(
            chunk for name, data in files.items() for chunk in file_entry(name, len(data), io.BytesIO(data))
        )
    )


def contents(data):
    """The files in a tar.gz file, as the standard library reads them."""
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar if member.isfile()}


class Site:
    """The real routes on a loopback port, with a reactor of their own in a thread. No duty runs by itself."""

    def __init__(self, world, public_url=""):
        self.world = world
        self._loop = loop = asyncio.new_event_loop()
        loop.set_default_executor(RequestThreads(4))
        self._thread = threading.Thread(target=loop.run_forever, daemon=True)
        self._thread.start()
        self._wait_for(self._listen(public_url))
        # TLS would leave its writes to the global reactor, which doesn't run here.
        self._clock = mock.patch("twisted.protocols.tls._get_default_clock", lambda: self._reactor)
        self._clock.start()

    def _wait_for(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _listen(self, public_url):
        wms, loop = self.world.wms, self._loop
        self._reactor = AsyncioSelectorReactor(loop)
        connections = Connections(wms.settings.overload, 1000)
        self.routes = routes = Routes(wms, connections)
        certificates = Certificates(self.world.folder / "identity", ["127.0.0.1"], wms.settings)
        new_channel = partial(TlsChannel, certificates=certificates, allows_plain=True)
        factory = HttpFactory(connections, lambda channel: Exchange(channel, routes.handle), new_channel)
        self.port = self._reactor.listenTCP(0, factory, interface="127.0.0.1").getHost().port
        self.url = f"http://127.0.0.1:{self.port}"
        routes.address = Address(public_url or self.url, "")
        wms.notifier.subscribe(lambda news: loop.is_closed() or loop.call_soon_threadsafe(routes.hear, news))

    async def _stop(self):
        self._reactor.disconnectAll()
        for waker in list(self._reactor._internalReaders):
            self._reactor.removeReader(waker)
            waker.connectionLost(None)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    def close(self):
        self._wait_for(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._clock.stop()
        self.routes.admission.close()

    def token(self, owner, role="user", **options):
        return self.world.wms.tokens.create(owner, Role(role), "users", **options)

    def link(self, owner, role="user", **options):
        """For `Browser.sign_in`."""
        wms = self.world.wms
        caller = wms.tokens.authenticate(self.token(owner, role, **options))
        return f"{self.url}/sign-in#{wms.sessions.make_link(caller, 600)}"

    def visitor(self, owner, role="user", **options):
        visitor = Visitor(self.port)
        visitor.sign_in(self.token(owner, role, **options))
        return visitor


class Reply(HTMLParser):
    """`text` is what a reader sees, `links` are (label, href), and `buttons` are the forms' labels.

    Addresses are shown without the session's `base`, once it has been checked that they have it.
    """

    def __init__(self, path, response, base=""):
        super().__init__()
        self.path, self.status, self.headers, self.body = (
            path,
            response.status,
            response.headers,
            response.read(),
        )
        self.html = self.body.decode() if "html" in self.headers.get("Content-Type", "") else ""
        if base:
            strays = re.findall(r' (?!value)[a-z-]+="/(?!s/|static/|api/)[^"]*"', self.html)
            assert not [each for each in strays if not each.startswith((" title=", " placeholder="))]
            self.html = self.html.replace(base, "")
        self.tags, self.forms, self._links, self._words, self._form, self._label = [], [], [], [], None, None
        self.feed(self.html)
        self.text = " ".join(" ".join(self._words).split())
        self.links = [(link["label"].strip(), link["href"]) for link in self._links]
        self.buttons = [button["label"].strip() for form in self.forms for button in form["buttons"]]

    def handle_starttag(self, tag, pairs):
        attributes = dict(pairs)
        self.tags.append((tag, attributes))
        if tag == "form":
            self.forms.append(form := {"action": self.path, "fields": [], "buttons": [], **attributes})
            self._form = form
        elif tag == "a" and "href" in attributes:
            self._links.append(link := {**attributes, "label": ""})
            self._label = link
        elif tag == "button" and self._form:
            self._form["buttons"].append(button := {**attributes, "label": ""})
            self._label = button
        elif tag == "input" and self._form and "name" in attributes:
            is_sent = attributes.get("type") not in ("checkbox", "radio", "file") or "checked" in attributes
            if is_sent:
                self._form["fields"].append((attributes["name"], attributes.get("value", "")))

    def handle_endtag(self, tag):
        self._form = None if tag == "form" else self._form
        self._label = None if tag in ("a", "button") else self._label

    def handle_data(self, data):
        self._words.append(data)
        if self._label:
            self._label["label"] += data

    def link(self, label):
        return next(href for text, href in self.links if label in text)

    @property
    def messages(self):
        found = re.findall(r'<p class="message .*?<span>(.*?)</span>', self.html, re.DOTALL)
        return [html.unescape(re.sub("</?code>", "`", text)) for text in found]


class Visitor:
    """A browser without scripts: it keeps cookies, follows redirects and fills forms in.

    Paths are given without the session's base.
    """

    def __init__(self, port):
        self.port, self.cookies, self.csrf, self.base = port, {}, "", ""

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=90)

    def request(self, verb, path, body=None, headers=(), follow=True):
        connection = self.connect()
        cookie = "; ".join(f"{name}={value}" for name, value in self.cookies.items())
        base = "" if path.startswith(("/api/", "/RPC2", "/static/")) else self.base
        connection.request(verb, base + path, body, {"Cookie": cookie, **dict(headers)})
        reply = Reply(path, connection.getresponse(), base)
        connection.close()
        for line in reply.headers.get_all("Set-Cookie", ()):
            name, _, value = line.partition(";")[0].partition("=")
            self.cookies = {key: kept for key, kept in (self.cookies | {name: value}).items() if kept}
            self.base = (re.findall("Path=(/s/[^/]+)/", line) or [self.base])[0]
        if "Location" in reply.headers:
            reply.headers.replace_header("Location", reply.headers["Location"].removeprefix(self.base))
        for form in reply.forms:
            self.csrf = dict(form["fields"]).get("csrf", self.csrf)
        return self.get(reply.headers["Location"]) if follow and reply.status == 303 else reply

    def get(self, path, /, **query):
        return self.request("GET", path + (f"?{urlencode(query, doseq=True)}" if query else ""))

    def post(self, path, /, follow=True, **fields):
        """With the CSRF token, unless `csrf` is given."""
        body = urlencode({"csrf": self.csrf, **fields}, doseq=True)
        return self.request("POST", path, body, {"Content-Type": "application/x-www-form-urlencoded"}, follow)

    def press(self, page, label, /, **typed):
        """Sends the first form that has this button, as it stands but for `typed`."""
        pairs = ((form, button) for form in page.forms for button in form["buttons"])
        form, button = next(pair for pair in pairs if pair[1]["label"].strip() == label)
        fields = {}
        for name, value in [
            *form["fields"],
            *[(button.get("name"), button.get("value"))] * ("name" in button),
        ]:
            fields.setdefault(name, []).append(value)
        action = button.get("formaction", form["action"])
        if form.get("method") == "post":
            return self.post(action, **{"csrf": "", **fields, **typed})
        return self.get(action.partition("?")[0], **fields | typed)

    def upload(self, path, fields, files=()):
        """As multipart/form-data. `fields` are pairs, and `files` have a field, a name and bytes."""
        parts = [(f'name="{name}"', value.encode()) for name, value in fields]
        parts += [(f'name="{field}"; filename="{name}"', data) for field, name, data in files]
        body = b"".join(
            f"--cut\r\nContent-Disposition: form-data; {head}\r\n\r\n".encode() + data + b"\r\n"
            for head, data in parts
        )
        kind = {"Content-Type": "multipart/form-data; boundary=cut"}
        return self.request("POST", path, body + b"--cut--\r\n", kind)

    def sign_in(self, token):
        return self.press(self.get("/sign-in"), "Sign in", token=token)
