"""Where `run` finds its private server."""

from dirac_wms.client.private import private_server

__all__ = ["private_server"]
