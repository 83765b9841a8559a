"""The form that checks and submits a JDL with its files."""

import asyncio
import hashlib
import re
import secrets
from dataclasses import dataclass, field

import msgspec

from dirac_wms.api.http.errors import explain
from dirac_wms.api.http.request import Response
from dirac_wms.api.http.threads import on_storage
from dirac_wms.api.portal.formats import sentence
from dirac_wms.api.portal.registry import Pages
from dirac_wms.api.portal.request import Visit
from dirac_wms.api.portal.uploads import Uploads
from dirac_wms.core.errors import BadInput, MissingSandboxes, TooLarge, WmsError
from dirac_wms.core.limits import JDL_BYTES
from dirac_wms.core.text import decode
from dirac_wms.services.receiver.attachments import MOST_FILES, Attachment
from dirac_wms.services.receiver.web_submission import Draft, Drafts, clean_path
from dirac_wms.storage.sandboxes import Upload

pages = Pages()

_KEPT = re.compile(r"([0-9a-f]{64}) ([0-9]{1,18}) (.+)")
_EARLIER = re.compile(r"([0-9a-f]{64}) (.+)")


@dataclass
class Form:
    """What goes back to the browser. A page can't choose files, so it lists those that the server has."""

    jdl: str = ""
    file_name: str = "job.jdl"
    hold: bool = False
    nonce: str = field(default_factory=lambda: secrets.token_hex(16))
    files: dict[str, Attachment] = field(default_factory=dict)
    earlier: dict[str, str] = field(default_factory=dict)  # the input archives of the job that it copies


@pages.get("/submit", needs="submit", nav=(90, "Submit"))
async def blank(visit: Visit) -> Response:
    form = Form()
    if job_id := visit.query.number("like"):
        form.jdl = await visit.call("getJobJDL", id=job_id)
        form.earlier = await asyncio.to_thread(
            visit.context.wms.web_submission(visit.context.caller).inputs_of, job_id
        )
    return await _show(visit, form)


@pages.post("/submit", needs="submit", streams=True)
async def send(visit: Visit) -> Response:
    wms, form = visit.context.wms, Form()
    drafts = wms.web_submission(visit.context.caller)
    with wms.store.begin() as spool:
        uploads = Uploads(visit, spool, wms.settings.max_sandbox_bytes)
        try:
            await uploads.read()
        except BadInput as error:
            uploads.refusal = error
        try:
            await on_storage(_fill, form, visit, uploads, spool, drafts)
        except WmsError as error:
            return await _refuse(visit, form, error)
    try:
        if not form.jdl.strip():
            raise BadInput("type a JDL, or choose a file that has one")
        draft = await asyncio.to_thread(
            drafts.read, form.jdl, form.file_name, list(form.files.values()), form.earlier
        )
        if visit.form.get("do") == "submit":
            return await _submit(visit, form, draft, await on_storage(drafts.pack, draft))
        why = (
            await visit.call("getWhy", jdl=form.jdl, fileName=form.file_name) if visit.may("getWhy") else None
        )
    except MissingSandboxes:
        return await _refuse(
            visit, form, BadInput("the server no longer has some of the files: add them again")
        )
    except WmsError as error:
        return await _refuse(visit, form, error)
    return await _show(visit, form, draft=draft, why=why)


def _fill(form: Form, visit: Visit, uploads: Uploads, spool: Upload, drafts: Drafts) -> None:
    """With all that can be saved, before it raises for what can't."""
    sent = visit.form
    # Not stripped, or the line numbers in a message would be off.
    form.jdl = "".join(sent.all("jdl")).replace("\r\n", "\n")
    form.file_name, form.nonce = (
        sent.get("file_name", form.file_name)[:255],
        sent.get("nonce", form.nonce)[:64],
    )
    form.hold = bool(sent.get("hold"))
    if "jdl_file" in uploads.texts:
        name, data = uploads.texts["jdl_file"]
        if len(data) > JDL_BYTES:
            uploads.refusal = TooLarge(f"{name[:200]} is too large to be a JDL")
        else:
            form.file_name, form.jdl = name[:255], decode(data).replace("\r\n", "\n")
    form.earlier = {
        one[2]: one[1] for one in map(_EARLIER.fullmatch, sent.all("earlier")[:MOST_FILES]) if one
    }
    for kept in filter(None, map(_KEPT.fullmatch, sent.all("kept")[:MOST_FILES])):
        path = clean_path(kept[3])
        form.files[path] = Attachment(path, int(kept[2]), kept[1])
    spool.flush()
    with spool.path.open("rb") as content:
        for file in uploads.files:
            if len(form.files) == MOST_FILES and file.path not in form.files:
                raise TooLarge(f"this form takes at most {MOST_FILES} files: use the command line for more")
            content.seek(file.start)
            attachment = drafts.attach(file.path, file.size, content)
            form.files[attachment.path] = attachment
    if uploads.refusal:
        raise uploads.refusal


async def _submit(visit: Visit, form: Form, draft: Draft, inputs: dict[str, str]) -> Response:
    # The same form sent twice is one job. One that was changed after going back is another.
    content = msgspec.json.encode((form.nonce, form.jdl, form.hold, inputs), order="sorted")
    accepted = await visit.call(
        "submit",
        jdl=form.jdl,
        requestId=f"portal-{hashlib.sha256(content).hexdigest()}",
        inputs=inputs,
        hold=form.hold,
        fileName=form.file_name,
    )
    job_id, warnings = accepted["job"]["JobID"], [*draft.warnings, *accepted["warnings"]]
    if draft.unused:
        warnings.append(
            f"the JDL doesn't name {', '.join(file.path for file in draft.unused[:5])}, which stayed behind"
        )
    text = "\n".join([f"Submitted as job {job_id}.", *map(sentence, warnings)])
    target = f"/jobs/{job_id}" if visit.may("getJobStatus") else "/submit"
    return visit.redirect(target, text, "warn" if warnings else "good")


async def _refuse(visit: Visit, form: Form, error: WmsError) -> Response:
    place = re.match(rf"{re.escape(form.file_name)}:([0-9]+):([0-9]+): ", error.message)
    return await _show(visit, form, explain(error)[0], error=error.message, place=place and place.groups())


async def _show(visit: Visit, form: Form, status: int = 200, **values: object) -> Response:
    limits = {"most_bytes": visit.context.wms.settings.max_sandbox_bytes, "most_files": MOST_FILES}
    nothing = dict.fromkeys(("error", "place", "draft", "why"))
    return await visit.page("submit.html", status, form=form, **limits, **nothing | values)
