"""Maps each request to what answers it, after checking its token and before reading its body."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from email.utils import formatdate
from functools import cached_property, partial
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import msgspec

from dirac_wms.api import openapi, xmlrpc
from dirac_wms.api.http.admission import Admission
from dirac_wms.api.http.auth import admit, audited, token_of
from dirac_wms.api.http.connections import Connections
from dirac_wms.api.http.errors import error_response, explain
from dirac_wms.api.http.job_files import job_file
from dirac_wms.api.http.request import Exchange, Response
from dirac_wms.api.http.staging import TransferTurns, UploadChecks, file_token, inputs, outputs
from dirac_wms.api.http.threads import on_storage
from dirac_wms.api.longpoll.revocations import Revocations
from dirac_wms.api.longpoll.subscriptions import Subscriptions
from dirac_wms.api.longpoll.sync import SyncHub
from dirac_wms.api.longpoll.watch import Watch
from dirac_wms.api.metrics import Load, Metrics
from dirac_wms.api.operations import OPERATIONS
from dirac_wms.api.operations.service_routing import may_be_held, service_of
from dirac_wms.api.operations.table import USERS, Address, Context, Effect
from dirac_wms.core.errors import BadInput, NotFound
from dirac_wms.core.identity import Caller, Right, Role
from dirac_wms.core.limits import MB, QUANTITY, REQUEST_BYTES
from dirac_wms.services.auth.proof import prove
from dirac_wms.services.common.notifications import Notification
from dirac_wms.services.matchmaker.calls import Call
from dirac_wms.services.staging import tickets
from dirac_wms.services.staging.transfers import Claim
from dirac_wms.services.wms import Wms
from dirac_wms.storage.sandboxes import Upload
from dirac_wms.wire import checkpoints, messages, proof, staging, startup
from dirac_wms.wire.transport import WARNING_HEADER

if TYPE_CHECKING:
    from dirac_wms.api.portal.app import Portal

T = TypeVar("T")

_PILOTS = frozenset({Role.PILOT})
_TEXT = "text/plain; charset=utf-8"
_PARTS = {
    "job": "([0-9]{1,18})",
    "attempt": "([0-9]{1,9})",
    "kind": "(stdout|stderr|output|summary)",
    "sha256": "([0-9a-f]{64})",
    "ticket": "([A-Za-z0-9_-]+)",
    "name": "([A-Za-z]+)",
}
_PILOT_FILE = re.compile(startup.FILE_PATH.format(**_PARTS))
_KB = 1024
_SMALL_BODY_BYTES = 256 * _KB
# About what it costs to store one, with its two commits.
_CHECKPOINT_SECONDS = 0.005
_FOR_EVER = "public, max-age=31536000, immutable"


class _StageIn(msgspec.Struct):
    after: Annotated[int, msgspec.Meta(ge=0)] = 0


class _StageOut(msgspec.Struct):
    files: list[staging.NewFile]


class _Offer(msgspec.Struct):
    serial: Annotated[int, msgspec.Meta(ge=1, le=QUANTITY)]
    content: Annotated[str, msgspec.Meta(max_length=64)]
    made_from: Annotated[str, msgspec.Meta(max_length=64)]
    seconds: Annotated[float, msgspec.Meta(ge=0, le=QUANTITY)]


class _FileToken(msgspec.Struct):
    authorities: str = ""


class _Log(msgspec.Struct):
    text: str


async def _decode(exchange: Exchange, kind: type[T], limit: int = REQUEST_BYTES) -> T:
    try:
        return msgspec.json.decode(await exchange.body(limit), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadInput(f"the request can't be read: {error}") from None


async def _in_proportion(size: int, decode: Callable[[Any], T], body: object) -> T:
    """Decodes a large body in a thread, charged to its caller, so that the reactor doesn't block."""
    return await asyncio.to_thread(decode, body) if size > _SMALL_BODY_BYTES else decode(body)


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value))


async def _finish(upload: Upload, keep: Callable[[Upload], object]) -> Response:
    def finish() -> object:
        with upload:
            return keep(upload) or True

    # Shielded, since a client that hangs up now would otherwise leave the file behind.
    return _json(await asyncio.shield(on_storage(finish)))


class Routes:
    def __init__(self, wms: Wms, connections: Connections) -> None:
        self._wms = wms
        self._watch = Watch(wms.settings.poll_seconds)
        self.hub = SyncHub(wms.match_maker, wms.settings, wms.pacer)
        self.admission = Admission(wms.settings.overload, connections.most, self.hub.waiting, wms.pacer)
        self._transfer_turns = TransferTurns(wms)
        self._upload_checks = UploadChecks(wms)
        self._subscriptions = Subscriptions(wms)
        self._metrics = Metrics(wms, Load(self.admission, connections))
        self._revocations = Revocations(wms.tokens)
        self._portal: Portal | None = None
        self.address = Address("", "")
        routes: list[tuple[str, Callable[..., Awaitable[Response]]]] = [
            (f"POST {messages.SYNC_PATH}", self._sync),
            ("POST /api/v1/{name}", self._operation),
            ("POST /RPC2", self._xmlrpc),
            (f"GET {messages.INPUT_PATH}", self._get_input),
            (f"PUT {messages.UPLOAD_PATH}", self._put_file),
            (f"POST {staging.INPUTS_PATH}", self._stage_in),
            (f"POST {staging.OUTPUTS_PATH}", self._stage_out),
            (f"POST {checkpoints.RESUME_PATH}", self._resume),
            (f"GET {checkpoints.CHECKPOINT_PATH}", self._get_checkpoint),
            (f"PUT {checkpoints.CHECKPOINT_PATH}", self._put_checkpoint),
            (f"GET {tickets.PATH}", self._get_by_ticket),
            (f"PUT {tickets.PATH}", self._put_by_ticket),
            (f"POST {tickets.PATH}{staging.TOKEN_SUFFIX}", self._file_token),
            (f"POST {tickets.PATH}{staging.CHECK_SUFFIX}", self._check_upload),
            (f"GET {startup.FILE_PATH}", self._get_pilot_file),
            (f"POST {startup.LOG_PATH}", self._put_pilot_log),
            ("PUT /api/v1/data/{sha256}", self._put_data),
            ("GET /api/v1/data", self._get_data),
            ("PUT /api/v1/sandboxes/{sha256}", self._put_sandbox),
            ("GET /api/v1/jobs/{job}/files/{kind}", self._get_file),
            (r"GET /api/v1/openapi\.json", self._openapi),
            (f"GET {proof.PROOF_PATH}", self._prove),
            ("GET /healthz", self._health),
            ("GET /metrics", self._render_metrics),
        ]
        self._routes = [(re.compile(pattern.format(**_PARTS)), handler) for pattern, handler in routes]

    def hear(self, notification: Notification) -> None:
        self.hub.hear(notification)
        self._watch.hear(notification)
        self._revocations.hear(notification)
        self._subscriptions.hear(notification)

    async def handle(self, exchange: Exchange) -> Response:
        try:
            response = await self._dispatch(exchange)
            exchange.count_reply(response)
        except Exception as error:
            response = error_response(error)
        self._metrics.count_request(response.status)
        return response

    async def handle_plain(self, exchange: Exchange) -> Response:
        """The port that proxies reach without TLS, where nothing that needs a token is served."""
        if exchange.verb == "GET" and _PILOT_FILE.fullmatch(exchange.route):
            return await self.handle(exchange)
        return error_response(NotFound("this port serves only the files that pilots start with"))

    async def _dispatch(self, exchange: Exchange) -> Response:
        request = f"{exchange.verb} {exchange.route}"
        for pattern, handler in self._routes:
            if match := pattern.fullmatch(request):
                if not self._wms.services.are_all:
                    self._wms.services.require(service_of(exchange.route))
                if may_be_held(exchange.route):
                    return await self._revocations.guard(
                        token_of(exchange), handler(exchange, *match.groups())
                    )
                return await handler(exchange, *match.groups())
        if not exchange.route.startswith(("/api/", "/RPC2")):
            return await self._show_portal(exchange)
        raise NotFound(f"nothing answers {request[:200]}: /api/v1/openapi.json lists the operations")

    async def _caller(
        self, exchange: Exchange, roles: frozenset[Role] = frozenset(Role), right: Right | None = None
    ) -> Caller:
        caller = await admit(self._wms.tokens, self.admission, exchange)
        caller.require_role(roles, "this route")
        if right:
            caller.require_right(right, "this route")
        return caller

    def _anyone(self, exchange: Exchange) -> None:
        exchange.let_in(self.admission.admit_anonymous(exchange.address))

    def _context(self, caller: Caller) -> Context:
        return Context(
            self._wms, self._watch, self.address, caller, self.hub.idle_pilots, self._subscriptions
        )

    async def _claim(self, exchange: Exchange, job: str, attempt: str) -> Claim:
        caller = await self._caller(exchange, _PILOTS)
        return Claim(caller.pilot_id, int(job), int(attempt), exchange.header(messages.KEY_HEADER))

    async def _sync(self, exchange: Exchange) -> Response:
        caller = await self._caller(exchange, _PILOTS)
        return _json(await self.hub.answer(Call.decode(caller.pilot_id, await exchange.body(REQUEST_BYTES))))

    async def _operation(self, exchange: Exchange, name: str) -> Response:
        caller = await self._caller(exchange)
        operation = OPERATIONS.find(name, caller)
        exchange.only_reads = operation.effect is Effect.READS
        body = await exchange.body(REQUEST_BYTES)
        arguments = await _in_proportion(len(body), operation.from_json, body)
        context = self._context(caller)
        response = _json(await operation.run(context, arguments))
        if context.warnings:
            text = ". ".join(filter(None, [*context.warnings, caller.warning]))
            response.headers[WARNING_HEADER] = text.encode("ascii", "backslashreplace").decode()
        return response

    async def _xmlrpc(self, exchange: Exchange) -> Response:
        caller = await self._caller(exchange)
        body = await exchange.body(REQUEST_BYTES)
        try:
            name, values = await asyncio.to_thread(xmlrpc.decode_call, body)
            operation = OPERATIONS.find(name, caller)
            exchange.only_reads = operation.effect is Effect.READS
            context = self._context(caller)
            running = operation.run(
                context, await _in_proportion(len(body), operation.from_positions, values)
            )
            guarded = self._revocations.guard(token_of(exchange), running) if may_be_held(name) else running
            result = await guarded
            reply = await asyncio.to_thread(xmlrpc.encode_result, result)
        except Exception as error:
            status, known = explain(error)
            reply = xmlrpc.encode_fault(status, known.message)
        return Response(reply, content_type="text/xml; charset=utf-8")

    async def _get_input(self, exchange: Exchange, job: str, attempt: str, sha256: str) -> Response:
        claim = await self._claim(exchange, job, attempt)
        return Response.of_file(*await on_storage(self._wms.transfers.open_input, claim, sha256))

    async def _put_file(self, exchange: Exchange, job: str, attempt: str, kind: str, sha256: str) -> Response:
        claim, transfers = await self._claim(exchange, job, attempt), self._wms.transfers
        job_record, settings = (
            await asyncio.to_thread(transfers.check_upload, claim, kind),
            self._wms.settings,
        )
        # A merge holds the output of many jobs.
        limit = max(settings.max_file_bytes, settings.max_sandbox_bytes) if job_record.is_merge else None
        return await self._upload(
            exchange, sha256, lambda upload: transfers.keep_upload(claim, kind, upload), limit
        )

    async def _put_sandbox(self, exchange: Exchange, sha256: str) -> Response:
        caller = await self._caller(exchange, USERS, Right.CREATE)
        return await self._upload(
            exchange, sha256, lambda upload: self._wms.receiver.keep_sandbox(caller, upload)
        )

    async def _stage_in(self, exchange: Exchange, job: str, attempt: str) -> Response:
        claim, asked = await self._claim(exchange, job, attempt), await _decode(exchange, _StageIn)
        return _json(await inputs(self._wms, claim, asked.after))

    async def _stage_out(self, exchange: Exchange, job: str, attempt: str) -> Response:
        claim, asked = await self._claim(exchange, job, attempt), await _decode(exchange, _StageOut)
        return _json({"places": await outputs(self._wms, claim, asked.files)})

    async def _resume(self, exchange: Exchange, job: str, attempt: str) -> Response:
        claim = await self._claim(exchange, job, attempt)
        asked = await _decode(exchange, checkpoints.Resumption, _KB)
        return _json(await asyncio.to_thread(self._wms.checkpoints.resume, claim, asked) or {})

    async def _get_checkpoint(self, exchange: Exchange, job: str, attempt: str, sha256: str) -> Response:
        claim = await self._claim(exchange, job, attempt)
        return Response.of_file(*await on_storage(self._wms.checkpoints.open, claim, sha256))

    async def _put_checkpoint(self, exchange: Exchange, job: str, attempt: str, sha256: str) -> Response:
        claim, service = await self._claim(exchange, job, attempt), self._wms.checkpoints
        try:
            offer: checkpoints.Offer = msgspec.to_builtins(
                msgspec.convert(exchange.query, _Offer, strict=False)
            )
        except msgspec.ValidationError as error:
            raise BadInput(f"the checkpoint's description can't be read: {error}") from None
        await asyncio.to_thread(service.admit, claim)
        await self._transfer_turns.wait(claim, _CHECKPOINT_SECONDS)
        return await self._upload(exchange, sha256, lambda upload: service.keep(claim, offer, upload))

    async def _get_by_ticket(self, exchange: Exchange, job: str, attempt: str, ticket: str) -> Response:
        claim = await self._claim(exchange, job, attempt)
        await self._transfer_turns.wait(claim)
        return Response.of_file(await on_storage(self._wms.stage_in.open, claim, ticket), None)

    async def _put_by_ticket(self, exchange: Exchange, job: str, attempt: str, text: str) -> Response:
        claim, stage_out = await self._claim(exchange, job, attempt), self._wms.stage_out
        await self._transfer_turns.wait(claim)
        ticket = await asyncio.to_thread(stage_out.redeem, claim, text)
        return await self._upload(
            exchange, ticket.sha256, lambda upload: stage_out.keep(ticket, upload), ticket.size
        )

    async def _file_token(self, exchange: Exchange, job: str, attempt: str, ticket: str) -> Response:
        claim, asked = await self._claim(exchange, job, attempt), await _decode(exchange, _FileToken, _KB)
        await self._transfer_turns.wait(claim)
        return _json(await file_token(self._wms, claim, ticket, asked.authorities))

    async def _check_upload(self, exchange: Exchange, job: str, attempt: str, ticket: str) -> Response:
        claim, upload = (
            await self._claim(exchange, job, attempt),
            await _decode(exchange, staging.Upload, _KB),
        )
        await self._transfer_turns.wait(claim)
        return _json(await self._upload_checks.answer(claim, ticket, upload))

    async def _get_pilot_file(self, exchange: Exchange, sha256: str) -> Response:
        self._anyone(exchange)
        stream, size = await asyncio.to_thread(self._wms.pilot_files.open, sha256)
        headers = {"Cache-Control": _FOR_EVER, "ETag": f'"{sha256}"', "Date": formatdate(usegmt=True)}
        return Response(content_type="application/octet-stream", headers=headers, stream=stream, size=size)

    async def _put_pilot_log(self, exchange: Exchange) -> Response:
        caller = await self._caller(exchange, _PILOTS)
        sent = await _decode(exchange, _Log, 2 * MB)
        await asyncio.to_thread(self._wms.pilot_logs.save, caller, caller.pilot_id, sent.text)
        return _json(True)

    async def _put_data(self, exchange: Exchange, sha256: str) -> Response:
        caller = await self._caller(exchange, USERS, Right.MODIFY)
        catalogue, query = self._wms.catalogue, exchange.query
        name, element, overwrite = (
            query.get("name", ""),
            query.get("element", ""),
            query.get("overwrite") in ("1", "true"),
        )
        upload_id = query.get("upload", "")
        await asyncio.to_thread(catalogue.check_put, caller, name, element, sha256, overwrite, upload_id)
        upload = await self._receive(exchange, sha256, self._wms.settings.max_file_bytes)
        arguments = {"name": name, "element": element, "overwrite": overwrite, "sha256": sha256}

        def keep(upload: Upload) -> object:
            if not upload_id:
                return catalogue.put(caller, name, element, upload, overwrite)
            catalogue.add_to_upload(caller, upload_id, name, element, upload)
            return True

        return await audited(self._wms.audit, caller, "putData", arguments, partial(_finish, upload, keep))

    async def _get_data(self, exchange: Exchange) -> Response:
        caller, query = await self._caller(exchange, USERS, Right.READ), exchange.query
        if query.get("outdated") not in ("1", "true"):
            await on_storage(self._wms.catalogue.require_current, caller, query.get("name", ""))
        stream = await on_storage(
            self._wms.catalogue.read, caller, query.get("name", ""), query.get("element", "")
        )
        return Response(content_type="application/octet-stream", stream=stream)

    async def _upload(
        self, exchange: Exchange, sha256: str, keep: Callable[[Upload], object], data_limit: int | None = None
    ) -> Response:
        return await _finish(await self._receive(exchange, sha256, data_limit), keep)

    async def _receive(self, exchange: Exchange, sha256: str, data_limit: int | None) -> Upload:
        upload = self._wms.store.begin()
        try:
            if data_limit is None:
                await exchange.receive(upload.write, self._wms.settings.max_sandbox_bytes, "a sandbox")
            else:
                await exchange.receive(upload.write, data_limit, "this file")
            upload.require_hash(sha256)
        except BaseException:
            upload.discard()
            raise
        return upload

    async def _get_file(self, exchange: Exchange, job: str, kind: str) -> Response:
        caller = await self._caller(exchange, USERS, Right.READ)
        attempt = exchange.query.get("attempt", "0")
        if not re.fullmatch(_PARTS["attempt"], attempt):
            raise BadInput("`attempt` must be a number")
        counts = exchange.query.get("mark") != "0"
        return await job_file(self._wms, caller, int(job), kind, int(attempt), counts)

    @cached_property
    def _document(self) -> bytes:
        return msgspec.json.encode(openapi.document(OPERATIONS))

    async def _openapi(self, exchange: Exchange) -> Response:
        self._anyone(exchange)
        return Response(self._document)

    async def _prove(self, exchange: Exchange) -> Response:
        exchange.let_in(self.admission.admit_stranger(exchange.address, exchange.early_bytes))
        hint, nonce = exchange.query.get("hint", ""), exchange.query.get("nonce", "")
        if not re.fullmatch(f"[0-9a-f]{{{proof.HINT_DIGITS}}} [0-9a-f]{{32}}", f"{hint} {nonce}"):
            raise BadInput(f"`hint` is {proof.HINT_DIGITS} hexadecimal digits, and `nonce` is 32")
        if not (fingerprint := exchange.fingerprint):
            raise BadInput("only a TLS connection that asked for the server's own certificate gets a proof")
        signature = await asyncio.to_thread(prove, self._wms.db, hint, nonce, fingerprint)
        return Response(signature.encode(), content_type=_TEXT)

    async def _health(self, exchange: Exchange) -> Response:
        self._anyone(exchange)
        await asyncio.to_thread(self._wms.counters)
        return _json({"status": "ok"})

    async def _render_metrics(self, exchange: Exchange) -> Response:
        self._anyone(exchange)
        return Response(await asyncio.to_thread(self._metrics.render), content_type=f"{_TEXT}; version=0.0.4")

    def _load_portal(self) -> "Portal":
        # Its templates' library would slow every start.
        from dirac_wms.api.portal.app import Portal

        return Portal(self._wms, self.admission, self._context, self.address.url)

    async def _show_portal(self, exchange: Exchange) -> Response:
        if not self._portal:
            self._portal = await asyncio.to_thread(self._load_portal)
        return await self._portal.handle(exchange)
