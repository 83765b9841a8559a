"""A pull-based pilot-job workload manager for scientific computing.

The names of the Python API are those of `dirac_wms.client`. They are loaded when they are first used,
since every command and every pilot imports this file.
"""

__version__ = "0.1.0"

# Type checkers take this for `typing`'s, which is slow to import.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from dirac_wms.client import *  # noqa: F403
else:

    def __getattr__(name):
        # `from dirac_wms import jdl` asks here first, and a pilot has no client package.
        if name[:1].isupper() or name in ("__all__", "local_server", "placeholder"):
            from importlib import import_module

            client = import_module("dirac_wms.client")
            if name == "__all__" or name in client.__all__:
                return getattr(client, name)
        raise AttributeError(f"module 'dirac_wms' has no attribute {name!r}")

    def __dir__():
        return [*globals(), *__getattr__("__all__")]
