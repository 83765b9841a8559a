"""One account's connection, made again whenever it is lost. Nothing is queued while it is down."""

import asyncio
import logging
import secrets
from collections.abc import Collection
from functools import partial
from typing import Any, Literal
from xml.etree.ElementTree import SubElement

import slixmpp
from slixmpp.exceptions import IqError, IqTimeout

from dirac_wms.core.errors import BadInput, Unavailable
from dirac_wms.jabber.settings import Account
from dirac_wms.wire.retry import pause_seconds

log = logging.getLogger(__name__)

ANSWER_SECONDS = 15
_PING_SECONDS = 20
_CAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 15.0
_SIGNAL = "{urn:dirac-wms:1}signal"
# Of these slixmpp uses none without TLS unless it is told to.
_MECHANISMS = {"PLAIN", *(f"SCRAM-SHA-{bits}{plus}" for bits in (1, 256) for plus in ("", "-PLUS"))}

# A signal is a notification for the other servers, a server's greeting or call to agents, or an agent's site.
Kind = Literal["news", "hello", "work", "site"]


def account_of(address: str) -> str:
    """Without the resource, which tells one account's connections apart."""
    return address.partition("/")[0]


class Party:
    """What a link reports, on its event loop. Senders are whole addresses, as the Jabber server vouches."""

    def connected(self) -> None:
        pass

    def disconnected(self) -> None:
        pass

    def signalled(self, sender: str, kind: str, text: str) -> None:
        pass

    def told(self, sender: str, text: str) -> None:
        """A chat message."""

    def seen(self, sender: str, is_present: bool, site: str) -> None:
        pass


class Link:
    """For one event loop. Messages and presence from any account but the `known` ones are dropped."""

    def __init__(self, account: Account, party: Party, known: Collection[str]) -> None:
        # At its lower levels it logs every stanza, and one of them holds the password.
        logging.getLogger("slixmpp").setLevel(logging.CRITICAL)
        self._account = account
        self._party = party
        self._known = known
        self._client: Any = None  # while it is logged in
        self.address = ""

    @property
    def is_up(self) -> bool:
        return self._client is not None

    async def run(self) -> None:
        failures, complaint = 0, ""
        while True:
            try:
                await self._stay_connected()
            except Exception as error:
                if self._client:
                    self._client, failures, complaint = None, 0, ""
                    self._party.disconnected()
                if str(error) != complaint:
                    is_fault = not isinstance(error, Unavailable | BadInput)
                    log.warning("Going on without Jabber: %s", error, exc_info=is_fault)
                failures, complaint = failures + 1, str(error)
            await asyncio.sleep(pause_seconds(failures, _LONGEST_PAUSE_SECONDS))

    def signal(self, to: str, kind: Kind, text: str = "") -> None:
        """A headline goes to each of an account's connections, and is never stored for a later one."""
        if self._client:
            _send_with(self._client.make_message(to, mtype="headline"), kind, text)

    def say(self, to: str, text: str, message_id: str = "") -> None:
        if self._client:
            # XML can't hold most control characters, and the Jabber server would hang up.
            body = "".join(c if c.isprintable() or c == "\n" else " " for c in text)
            try:
                message = self._client.make_message(to, body, mtype="chat")
            except slixmpp.InvalidJID:
                log.warning("No message can go to %r, which Jabber doesn't take for an address", to)
                return
            message["id"] = message_id or self._client.new_id()
            message.send()

    def appear(self, priority: int = 0) -> None:
        """Until this, nothing that is sent to the account comes here."""
        if self._client:
            self._client.send_presence(ppriority=priority)

    def appear_to(self, to: str, site: str) -> None:
        """The Jabber server tells `to` when this connection ends, with no roster needed."""
        if self._client:
            _send_with(self._client.make_presence(pto=to), "site", site)

    async def confirm(self) -> None:
        """Returns once the Jabber server has taken all that was sent before, since it keeps the order."""
        if not self._client:
            raise Unavailable("there is no connection to the Jabber server")
        try:
            await self._client.plugin["xep_0199"].send_ping(
                self._client.boundjid.host, timeout=ANSWER_SECONDS
            )
        except IqError:
            pass  # also an answer
        except IqTimeout:
            raise Unavailable("the Jabber server has stopped answering") from None

    async def _stay_connected(self) -> None:
        account, client = self._account, self._new_client()
        outcomes: asyncio.Queue[str] = asyncio.Queue()
        for event, outcome in {
            "session_start": "",
            "connection_failed": "the Jabber server can't be reached: {}",
            "ssl_invalid_chain": "the Jabber server's certificate is not trusted: {}",
            "failed_all_auth": "the Jabber server refuses the password, or has no TLS to protect it",
        }.items():
            # A domain's DNS records may name more hosts to try.
            if event != "connection_failed" or account.host:
                client.add_event_handler(
                    event, lambda why, text=outcome: outcomes.put_nowait(text.format(why))
                )
        # A moment later, since slixmpp reports a bad certificate only after the disconnection.
        closed = partial(outcomes.put_nowait, "the Jabber server has closed the connection")
        client.add_event_handler("disconnected", lambda _: client.loop.call_later(_CAUSE_SECONDS, closed))
        try:
            client.connect(account.host, account.port)
            if (fault := await _next(outcomes, ANSWER_SECONDS)) != "":
                raise Unavailable(fault or "the Jabber server can't be reached")
            if account.verifies_tls and "starttls" not in client.features:
                raise Unavailable("the Jabber server doesn't use TLS")
            self._client, self.address = client, client.boundjid.full
            log.info("Connected to Jabber as %s", account.address)
            self._party.connected()
            while not (fault := await _next(outcomes, _PING_SECONDS)):
                await self.confirm()
            raise Unavailable(fault)
        finally:
            client.cancel_connection_attempt()
            client.abort()
            # slixmpp has no call that ends its sending task.
            if sender := client._run_out_filters:
                sender.cancel()

    def _new_client(self) -> Any:
        account = self._account
        unsafe = not account.verifies_tls
        mechanisms = {"use_mechs": set(_MECHANISMS), "unencrypted_scram": unsafe, "unencrypted_plain": unsafe}
        client: Any = slixmpp.ClientXMPP(
            f"{account.address}/dirac-wms-{secrets.token_hex(6)}",
            account.password(),
            plugin_config={"feature_mechanisms": mechanisms},
            ssl_context=account.tls(),
        )
        client.register_plugin("xep_0199")
        client.enable_direct_tls, client.tls_services = False, set()
        client.add_filter("in", self._take)
        return client

    def _take(self, stanza: Any) -> Any:
        """Messages and presence stop here, so slixmpp keeps no roster of whoever writes."""
        if not isinstance(stanza, slixmpp.Message | slixmpp.Presence):
            return stanza
        sender, kind, signal = stanza.xml.get("from", ""), stanza.xml.get("type"), stanza.xml.find(_SIGNAL)
        if account_of(sender) not in self._known or sender == self.address:
            return None
        text = "" if signal is None else signal.text or ""
        if isinstance(stanza, slixmpp.Presence):
            if kind in (None, "unavailable"):
                self._party.seen(sender, kind is None, text)
        elif kind == "headline" and signal is not None:
            self._party.signalled(sender, signal.get("kind", ""), text)
        elif kind in (None, "chat", "normal") and stanza["body"]:
            self._party.told(sender, stanza["body"])
        return None


def _send_with(stanza: Any, kind: Kind, text: str) -> None:
    SubElement(stanza.xml, _SIGNAL, kind=kind).text = text
    stanza.send()


async def _next(outcomes: "asyncio.Queue[str]", seconds: float) -> str | None:
    try:
        async with asyncio.timeout(seconds):
            return await outcomes.get()
    except TimeoutError:
        return None
