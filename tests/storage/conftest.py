from tests.support.storage import storage_servers

__all__ = ["storage_servers"]
