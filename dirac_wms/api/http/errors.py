"""Translates errors into HTTP statuses."""

import logging

import msgspec

from dirac_wms.api.http.admission import TooManyRequests
from dirac_wms.api.http.request import Response
from dirac_wms.core import errors

log = logging.getLogger(__name__)

_STATUSES = (
    (errors.TooLarge, 413),
    (errors.BadInput, 400),
    (errors.NotAuthenticated, 401),
    (errors.NotPermitted, 403),
    (errors.NotFound, 404),
    (errors.Conflict, 409),
    (errors.Misdirected, 421),
    (TooManyRequests, 429),
    (errors.Unavailable, 503),
)


def explain(error: Exception) -> tuple[int, errors.WmsError]:
    """Anything unforeseen is logged in full, and the client learns only that it happened."""
    for kind, status in _STATUSES:
        if isinstance(error, kind):
            return status, error
    log.error("a request failed", exc_info=error)
    return 500, errors.WmsError("the server failed on this request: its log has the details")


def error_response(error: Exception) -> Response:
    status, known = explain(error)
    body = msgspec.json.encode(
        {"error": {"code": known.code, "message": known.message, "details": known.details}}
    )
    headers = {}
    if status == 401:
        headers["WWW-Authenticate"] = 'Bearer realm="dirac-wms"'
    elif status in (429, 503):
        headers["Retry-After"] = str(known.details.get("retry_after", 1))
    return Response(body, status, headers=headers)
