"""Joins a server to Jabber. All servers share one account, and so see each other's presence."""

import asyncio
import dataclasses
import logging
from collections.abc import Sequence

import msgspec

from dirac_wms.core.errors import Unavailable
from dirac_wms.jabber.link import ANSWER_SECONDS, Link, Party, account_of
from dirac_wms.jabber.settings import ServerAccount
from dirac_wms.services.common.notifications import Notification
from dirac_wms.services.jabber import chat
from dirac_wms.services.jabber.notices import Notice
from dirac_wms.services.servers.bulletins import RemoteNotification, add_to
from dirac_wms.services.wms import Wms

log = logging.getLogger(__name__)

# The first notification goes at once, and what follows within this time goes as one.
NOTIFICATION_SECONDS = 0.02
WAKE_SECONDS = 5.0
# More would pass Prosody's limit on a stanza, and the others come through the database.
_MOST_IDS = 5000
_MOST_QUESTIONS = 20
_FIELDS = [field.name for field in dataclasses.fields(Notification)]


class Bridge(Party):
    def __init__(self, wms: Wms, account: ServerAccount, loop: asyncio.AbstractEventLoop) -> None:
        self._wms = wms
        self._account = account
        self._loop = loop
        self._link = Link(account, self, {account.address, *account.agents, *account.users})
        self._servers: set[str] = set()  # the others
        self._unsent = Notification()
        self._has_unsent, self._has_work = asyncio.Event(), asyncio.Event()
        self._questions: asyncio.Queue[tuple[str, str]] = asyncio.Queue(_MOST_QUESTIONS)
        wms.notifier.subscribe(self._hear)

    async def run(self) -> None:
        await asyncio.gather(self._link.run(), self._pass_on(), self._wake_agents(), self._answer())

    def connected(self) -> None:
        self._wms.presence.agents, self._wms.notices.send = {}, self._send_notices
        self._appear()
        for agent in self._account.agents:
            self._link.signal(agent, "hello")

    def disconnected(self) -> None:
        self._wms.presence.agents = self._wms.notices.send = None
        self._servers.clear()

    def seen(self, sender: str, is_present: bool, site: str) -> None:
        account, presence = account_of(sender), self._wms.presence
        if account == self._account.address:
            if is_present != (sender in self._servers):
                self._servers ^= {sender}
                self._appear()
        elif account in self._account.agents and presence.agents is not None:
            agents = {agent: known for agent, known in presence.agents.items() if agent != sender}
            if is_present and site in self._account.agents[account]:
                agents[sender] = site
            presence.agents = agents

    def signalled(self, sender: str, kind: str, text: str) -> None:
        if kind == "news" and account_of(sender) == self._account.address:
            try:
                notification = msgspec.json.decode(text, type=RemoteNotification)
            except (msgspec.DecodeError, RecursionError) as error:
                log.warning("The notification from %s can't be read: %s", sender, error)
            else:
                self._wms.notifier.publish(notification)

    def told(self, sender: str, text: str) -> None:
        if account_of(sender) in self._account.users and not self._questions.full():
            self._questions.put_nowait((sender, text))

    def _appear(self) -> None:
        """A chat goes to the connection with the highest priority, so just one server takes that."""
        self._link.appear(priority=int(all(self._link.address < other for other in self._servers)))

    def _hear(self, notification: Notification) -> None:
        is_wanted = self._servers or (notification.waiting and self._wms.presence.agents)
        if is_wanted and not isinstance(notification, RemoteNotification):
            self._loop.call_soon_threadsafe(self._gather, notification)

    def _gather(self, notification: Notification) -> None:
        add_to(self._unsent, notification)
        self._has_unsent.set()
        if notification.waiting:
            self._has_work.set()

    async def _pass_on(self) -> None:
        while await self._has_unsent.wait():
            self._has_unsent.clear()
            notification, self._unsent = self._unsent, Notification()
            # One by one, since Prosody drops a headline from an account to itself.
            for server in self._servers:
                values = ((name, getattr(notification, name)) for name in _FIELDS)
                told = {name: list(v)[:_MOST_IDS] if isinstance(v, set) else v for name, v in values if v}
                self._link.signal(server, "news", msgspec.json.encode(told).decode())
            await asyncio.sleep(NOTIFICATION_SECONDS)

    async def _wake_agents(self) -> None:
        while await self._has_work.wait():
            self._has_work.clear()
            for agent in self._wms.presence.agents or ():
                self._link.signal(agent, "work")
            await asyncio.sleep(WAKE_SECONDS)

    async def _answer(self) -> None:
        """One at a time, so that no chat takes more than one thread."""
        while True:
            sender, text = await self._questions.get()
            owner = self._account.users[account_of(sender)]
            try:
                self._link.say(
                    sender, await asyncio.to_thread(chat.answer, self._wms.monitoring, owner, text)
                )
            except Exception:
                log.exception("A chat message from %s could not be answered", sender)

    def _send_notices(self, notices: Sequence[Notice]) -> None:
        """For the duty's thread."""

        async def send() -> None:
            for notice in notices:
                self._link.say(notice.address, notice.text, f"dirac-wms-job-{notice.job_id}")
            await self._link.confirm()

        sending = asyncio.run_coroutine_threadsafe(send(), self._loop)
        try:
            sending.result(2 * ANSWER_SECONDS)
        except TimeoutError:
            sending.cancel()
            raise Unavailable("the Jabber server has not confirmed the messages") from None
