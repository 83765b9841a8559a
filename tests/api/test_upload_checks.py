import asyncio
import threading
from types import SimpleNamespace

from dirac_wms.api.http import staging


def test_a_long_check_goes_on_between_calls_and_each_upload_gets_its_own(monkeypatch):
    def check(_ticket, adler32, _md5):
        begun.append(adler32)
        release.wait()
        return {"problem": adler32}

    async def ask(name):
        return await checks.answer(None, "ticket", {"id": name, "adler32": name, "md5": ""})

    async def story():
        monkeypatch.setattr(staging, "_CHECK_WAIT_SECONDS", 0.01)
        early = [await ask("first"), await ask("first")]
        release.set()
        monkeypatch.undo()
        return [*early, await ask("second"), await ask("first")]

    begun, release = [], threading.Event()
    stage_out = SimpleNamespace(redeem=lambda *_: None, check=check)
    checks = staging.UploadChecks(SimpleNamespace(stage_out=stage_out))
    assert asyncio.run(story()) == [{"pending": True}] * 2 + [{"problem": "second"}, {"problem": "first"}]
    assert sorted(begun) == ["first", "second"]
