"""What servers and agents tell each other through a real Prosody, in one process."""

import asyncio
import threading
from types import SimpleNamespace

import msgspec
import pytest

from dirac_wms.jabber.settings import AgentAccount, ServerAccount
from dirac_wms.services.jabber.presence import Presence
from dirac_wms.services.notifications import News, Notifier
from tests.support.cluster import until
from tests.support.prosody import Person, Prosody

Bridge = pytest.importorskip("dirac_wms.server.jabber").Bridge
present = pytest.importorskip("dirac_wms.agents.jabber").present
pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def prosody():
    with Prosody("wms", "north", "eve") as made:
        yield made


@pytest.fixture
def servers(prosody):
    """Two that have found each other. Each has in `heard` what its notifier has published."""
    settings = prosody.account("wms", agents={"north@localhost": ["north"], "south@localhost": ["south"]})
    account, loop = msgspec.convert(settings, ServerAccount), asyncio.new_event_loop()
    made = [
        SimpleNamespace(notifier=Notifier(), presence=Presence(account), notices=SimpleNamespace(), heard=[])
        for _ in range(2)
    ]
    for wms in made:
        wms.notifier.subscribe(wms.heard.append)
        wms.loop, wms.bridge = loop, Bridge(wms, account, loop)
    tasks = [loop.create_task(wms.bridge.run()) for wms in made]
    thread = threading.Thread(target=loop.run_until_complete, args=(asyncio.wait(tasks),), daemon=True)
    thread.start()
    until(lambda: all(len(wms.bridge._servers) == 1 for wms in made), "the servers to meet")
    yield made
    for task in tasks:
        loop.call_soon_threadsafe(task.cancel)
    thread.join()
    loop.close()


def has(wms, field, number):
    return any(number in getattr(news, field) for news in wms.heard)


def test_news_crosses_coalesced_and_does_not_come_back(servers):
    a, b = servers

    def burst():
        for pilot in range(1, 301):
            a.notifier.publish(News(pilots={pilot}, due=pilot == 7))

    a.loop.call_soon_threadsafe(burst)
    until(lambda: has(b, "pilots", 300), "the news")
    (news,) = (news for news in b.heard if news.pilots)
    assert (news.pilots, news.due, news.splitting) == (set(range(1, 301)), True, False)
    b.notifier.publish(News(followed={1}))
    until(lambda: has(a, "followed", 1), "the reply")
    assert sum(bool(news.pilots) for news in a.heard) == 300


def test_news_and_presence_count_only_from_the_configured_accounts(prosody, servers):
    a, _ = servers
    signal = "<signal xmlns='urn:dirac-wms:1' kind='{}'>{}</signal>"
    news = f"<message to='{a.bridge._link.address}' type='headline'>{{}}</message>"
    with Person(prosody, "eve") as eve, Person(prosody, "north") as north, Person(prosody, "wms") as third:
        for person in (eve, north):
            person.send(news.format(signal.format("news", '{"pilots": [1]}')))
            person.send(f"<presence to='wms@localhost'>{signal.format('site', 'south')}</presence>")
        third.send(news.format(signal.format("news", "[")))
        third.send(news.format(signal.format("news", '{"pilots": [2], "of_a_later_release": true}')))
        until(lambda: has(a, "pilots", 2), "the true news")
        assert not has(a, "pilots", 1)
        assert [a.presence.of(site) for site in ("south", "west")] == ["offline", ""]


def test_an_agent_is_seen_and_woken_when_jobs_are_queued(prosody, servers):
    a, b = servers
    account, woken = msgspec.convert(prosody.account("north", server="wms@localhost"), AgentAccount), []
    with present(account, "north", lambda: woken.append(True)):
        until(lambda: a.presence.of("north") == b.presence.of("north") == "online", "its presence")
        assert not woken
        a.notifier.publish(News(waiting=True))
        until(lambda: woken, "the call")
    until(lambda: a.presence.of("north") == "offline", "it to leave")
