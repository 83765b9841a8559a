"""Requests to the API server, through the official client. Objects are plain JSON, as kubectl shows them."""

import json
import os
from collections.abc import Mapping
from decimal import Decimal
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from dirac_wms.agents.batch.call_timeout import CallTimeout
from dirac_wms.agents.batch.errors import BatchError, Rejected, Uncertain
from dirac_wms.agents.batch.kubernetes.options import Options
from dirac_wms.agents.settings import CeSettings

try:
    import kubernetes
    import urllib3
except ImportError as error:
    raise ImportError(f"{error}; it needs `pip install 'dirac-wms[kubernetes]'`") from None

Object = dict[str, Any]

# In a path, this stands for the CE's namespace.
NAMESPACED = "namespaces/{namespace}"
JOBS = f"/apis/batch/v1/{NAMESPACED}/jobs"
PODS = f"/api/v1/{NAMESPACED}/pods"
SECRETS = f"/api/v1/{NAMESPACED}/secrets"
EVENTS = f"/api/v1/{NAMESPACED}/events"

_DEFAULT_KUBECONFIG = "~/.kube/config"
_PAGE = 500
_MESSAGE_CHARACTERS = 1000


class Refusal(Rejected):
    """The API server's own answer."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.http_status = status


class _Session(NamedTuple):
    client: Any
    namespace: str


def quantity(text: str) -> Decimal:
    """Such as `500m` or `2Gi`. Raises ValueError."""
    return Decimal(kubernetes.utils.parse_quantity(text))


class Api:
    """Thread-safe. It reads the credentials at the first request, and again after they have failed."""

    def __init__(self, settings: CeSettings, options: Options) -> None:
        self._settings = settings
        self._options = options
        # A kubeconfig's credential plug-in has no time-out of its own.
        self._timeout = CallTimeout(settings.command_timeout_seconds)
        self._session: _Session | None = None

    @property
    def namespace(self) -> str:
        return self._timeout.run(self._open, "the kubeconfig's credential plug-in").namespace

    def get(self, path: str, **query: object) -> Object:
        return _decoded(self.send("GET", path, query))

    def list(self, path: str, **query: object) -> list[Object]:
        items: list[Object] = []
        rest: dict[str, str] = {}
        while True:
            page = self.get(path, **query, limit=_PAGE, **rest)
            if "items" not in page:
                raise BatchError(f"the answer to a listing is not Kubernetes': {str(page)[:200]}")
            items += page["items"] or []
            if not page.get("metadata", {}).get("continue"):
                return items
            rest = {"continue": page["metadata"]["continue"]}

    def create(self, path: str, body: Object) -> Object:
        # Otherwise a misspelt field is dropped.
        return _decoded(self.send("POST", path, {"fieldValidation": "Strict"}, body))

    def send(self, method: str, path: str, query: Mapping[str, object], body: Object | None = None) -> bytes:
        """Raises Rejected if it certainly had no effect, and otherwise Uncertain."""

        def exchange() -> bytes:
            is_fresh = self._session is None
            try:
                return self._exchange(method, path, query, body)
            except Refusal as refusal:
                if is_fresh or refusal.http_status != HTTPStatus.UNAUTHORIZED:
                    raise
            # The token may have been renewed since it was read.
            return self._exchange(method, path, query, body)

        return self._timeout.run(exchange, "Kubernetes")

    def close(self) -> None:
        self._timeout.close()
        if session := self._session:
            session.client.close()

    def _exchange(self, method: str, path: str, query: Mapping[str, object], body: Object | None) -> bytes:
        client, namespace = self._open()
        server, seconds = f"Kubernetes at {client.configuration.host}", self._settings.command_timeout_seconds
        try:
            response = _request(client, method, path, namespace, query, body, seconds)
            data: bytes = response.read()
        except Exception as error:
            self._session = None
            raise _failure(error, server, seconds) from None
        if HTTPStatus.OK <= response.status < HTTPStatus.MULTIPLE_CHOICES:
            return data
        message = f"{server}: {_complaint(data) or response.reason}"
        if response.status == HTTPStatus.UNAUTHORIZED or "system:anonymous" in message:
            self._session = None
            message += " (the agent's credentials are missing or wrong, or have expired)"
        # An admission webhook's refusal can have any status.
        if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR and "denied the request" not in message:
            raise Uncertain(message)
        raise Refusal(message, response.status)

    def _open(self) -> _Session:
        if session := self._session:
            return session
        # A request that is repeated could be done twice, and a redirect could take the token elsewhere.
        configuration = kubernetes.client.Configuration(host="", retries=False)
        given = self._options.kubeconfig or os.environ.get("KUBECONFIG", "")
        has_file = given or self._options.context or os.path.exists(os.path.expanduser(_DEFAULT_KUBECONFIG))
        is_in_cluster = not has_file and "KUBERNETES_SERVICE_HOST" in os.environ
        path = given or _DEFAULT_KUBECONFIG
        source = "the service account of the agent's Pod" if is_in_cluster else f"the kubeconfig {path}"
        try:
            if is_in_cluster:
                namespace = _load_in_cluster(configuration)
            else:
                namespace = _load_kubeconfig(configuration, path, self._options.context)
            client = kubernetes.client.ApiClient(configuration)
        except Exception as error:
            raise Rejected(f"can't use {source}: {_without_contents(error)}") from None
        if not configuration.host:
            raise Rejected(f"can't use {source}: its cluster has no `server`")
        session = self._session = _Session(client, self._settings.queue or namespace or "default")
        return session


def _load_in_cluster(configuration: Any) -> str:
    """Returns the Pod's own namespace."""
    kubernetes.config.load_incluster_config(configuration)
    token = Path(kubernetes.config.incluster_config.SERVICE_TOKEN_FILENAME)
    return token.with_name("namespace").read_text().strip()


def _load_kubeconfig(configuration: Any, path: str, context: str) -> str:
    """Returns the context's namespace."""
    kubernetes.config.load_kube_config(path, context or None, configuration)
    # The library's own listing needs a current context, which a file may lack.
    merged = kubernetes.config.kube_config.KubeConfigMerger(path).config
    chosen = merged["contexts"].get_with_name(context or merged["current-context"])
    return str(chosen["context"].safe_get("namespace") or "")


def _without_contents(error: Exception) -> str:
    """A parser's message may quote the line that holds the token."""
    if isinstance(error, OSError | kubernetes.config.ConfigException):
        return str(error).partition("{")[0].rstrip("/ ")
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1} is not valid YAML"
    return f"it is malformed ({type(error).__name__})"


def _request(
    client: Any,
    method: str,
    path: str,
    namespace: str,
    query: Mapping[str, object],
    body: Object | None,
    seconds: float,
) -> Any:
    _, url, headers, body, _ = client.param_serialize(
        method,
        path,
        path_params={"namespace": namespace},
        query_params=list(query.items()),
        header_params={"Accept": "application/json, */*", "Content-Type": "application/json"},
        body=body,
        auth_settings=["BearerToken"],
    )
    # The library keeps the line break that ends a `tokenFile`.
    headers = {name: value.strip() for name, value in headers.items()}
    return client.call_api(method, url, headers, body, _request_timeout=seconds)


def _failure(error: Exception, server: str, seconds: float) -> BatchError:
    errors = urllib3.exceptions
    if isinstance(error, errors.ConnectTimeoutError | errors.ProxyError):
        return Rejected(f"can't reach {server}: {error.__cause__ or error}")
    if isinstance(error, errors.TimeoutError):
        return Uncertain(f"{server} gave no answer in {seconds:g} s")
    if isinstance(error, kubernetes.client.ApiException):
        # This is how the library passes on a fault of TLS.
        words = " ".join(str(error.reason).split())
        return (Rejected if "CERTIFICATE" in words else Uncertain)(f"{server}: {words}")
    if isinstance(error, errors.HTTPError | OSError):
        return Uncertain(f"{server}: {error}")
    # Its message may quote a header.
    return Rejected(f"can't make a request to {server}: check the credentials ({type(error).__name__})")


def _complaint(data: bytes) -> str:
    try:
        text = str(json.loads(data)["message"])
    except (ValueError, KeyError, TypeError):
        text = data.decode(errors="replace")
    return " ".join(text.split())[:_MESSAGE_CHARACTERS]


def _decoded(data: bytes) -> Object:
    try:
        if isinstance(found := json.loads(data), dict):
            return found
    except ValueError:
        pass
    raise Uncertain(f"the answer is not Kubernetes': {_complaint(data)[:200]}")
