"""The release of PyPI's `drmaa` whose interface this is, for programs that check it."""

VERSION = (0, 7, 9)
__version__ = ".".join(map(str, VERSION))
