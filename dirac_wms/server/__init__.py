"""The server process: the one place where the database, the services and the API are wired together."""

from dirac_wms.server.main import DEFAULT_LISTEN, serve

__all__ = ["DEFAULT_LISTEN", "serve"]
