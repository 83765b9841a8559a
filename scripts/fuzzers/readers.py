"""Fuzzes one reader with atheris. It goes on after a fault, and keeps one input for each place that fails."""

import os
import sys
import traceback
from pathlib import Path

import atheris

_READERS = [
    "dirac_wms.jdl",
    "dirac_wms.wire",
    "dirac_wms.services.matchmaker.calls",
    "dirac_wms.services.matchmaker.reports",
]
_READERS += ["dirac_wms.services.live.updates", "dirac_wms.api.xmlrpc", "tarfile", "xmlrpc"]
_SLOWEST_SECONDS = 20


def fuzz(name: str, seconds: int, folder: Path) -> None:
    """libFuzzer ends the process."""
    with atheris.instrument_imports(include=_READERS):
        from scripts.fuzzers.seeds import seeds, words
        from tests.support.fuzzing import TARGETS
    corpus, found = folder / "corpus", folder / "found"
    for path in (corpus, found):
        path.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds(name)):
        (corpus / f"seed-{number}").write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in words())
    (folder / "words").write_text("".join(f'"{word}"\n' for word in escaped))

    def once(data: bytes) -> None:
        try:
            TARGETS[name](data)
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            kept = found / f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}"
            if not kept.exists():
                traceback.print_exc()
            if not kept.exists() or len(data) < kept.stat().st_size:
                kept.write_bytes(data)

    options = [f"-max_total_time={seconds}", f"-timeout={_SLOWEST_SECONDS}", "-max_len=4096", "-verbosity=0"]
    options += [f"-dict={folder / 'words'}", f"-artifact_prefix={found}{os.sep}", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], *options, str(corpus)], once)
    atheris.Fuzz()


if __name__ == "__main__":
    fuzz(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
