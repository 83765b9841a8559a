"""The zipapp's entry point: `python pilot.pyz SETTINGS_FILE [MANIFEST...]`, or `--spool FOLDER`."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import sys
from collections.abc import Callable
from functools import partial

from dirac_wms.pilot.common.config import LEAVING_SIGNALS, PilotConfig
from dirac_wms.pilot.common.confinement import SANDBOX_METHODS, Confinement
from dirac_wms.pilot.common.transport import Transport
from dirac_wms.pilot.host import leftovers, scratch_faults, short_path
from dirac_wms.pilot.host.guardian import Guardian, remove_tree
from dirac_wms.pilot.isolation.methods import begin_choosing
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.relay import RelayClient

EXIT_FAULT = 1
EXIT_BAD_START = 2
# Where a pilot that can take no job keeps its own few files, for as long as it has to say why.
_REFUGES = ("/tmp", "/var/tmp", "/dev/shm", ".")


def main(arguments: list[str]) -> int:
    """Exits with 0 when it was idle, out of time or told to leave. Its last line of output says why."""
    if len(arguments) == 2 and arguments[0] == "--merge":
        from dirac_wms.pilot import merge

        return merge.main(arguments[1])
    # Until the loop can act on them, they wait.
    signal.pthread_sigmask(signal.SIG_BLOCK, LEAVING_SIGNALS)
    try:
        config, connect = _orders(arguments)
        scratch = config.scratch_folder(os.environ)
        _prepare_descriptors()
        swept = leftovers.sweep_beside(scratch)
        scratch, fault = _settle(scratch)
    except (OSError, ValueError) as error:
        print(f"The pilot can't start: {error}", file=sys.stderr)
        return EXIT_BAD_START
    guardian = Guardian(scratch)
    try:
        reason, faulty = _work(config, scratch, fault, connect, swept)
    finally:
        guardian.dismiss()
        remove_tree(scratch)
    print(reason, file=sys.stderr)
    return EXIT_FAULT if faulty else 0


def _settle(scratch: str) -> tuple[str, str]:
    """Makes the pilot's folder. Returns it, and why it isn't the one that was meant, if it isn't."""
    parent, name = os.path.split(scratch)
    if not (fault := _make(scratch)):
        short_path.make(scratch)
        return scratch, ""
    fault = f"{fault} ({parent})"
    for refuge in (os.path.realpath(f"{place}/{name}-{os.urandom(4).hex()}") for place in _REFUGES):
        if not _make(refuge, for_programs=False):
            return refuge, fault
    raise ValueError(fault)


def _make(folder: str, for_programs: bool = True) -> str:
    """Returns why it couldn't. One that exists is another pilot's, and an OSError."""
    try:
        os.mkdir(folder, 0o700)
        leftovers.claim(folder)
        fault = scratch_faults.by_trying(folder)
    except FileExistsError:
        raise
    except OSError as error:
        fault = scratch_faults.of_error(error)
    if not fault or (fault == scratch_faults.NO_PROGRAMS and not for_programs):
        return ""
    remove_tree(folder)
    return fault


def _orders(arguments: list[str]) -> tuple[PilotConfig, Callable[[], Transport]]:
    if len(arguments) == 2 and arguments[0] == "--spool":
        from dirac_wms.pilot.spool_transport import SpoolServer, SpoolTransport

        server = SpoolServer(arguments[1])
        return server.config, partial(SpoolTransport, server)
    if not arguments or any(len(word) != 64 for word in arguments[1:]):
        raise ValueError("its arguments are its settings file, and the hashes of any manifests")
    config = PilotConfig.load(arguments[0])
    config = config._replace(manifests=arguments[1:] or config.manifests)
    relay = RelayClient(config.relay) if config.relay else None
    return config, partial(_dial, Endpoint(config.url, config.token, config.fingerprint), relay)


def _dial(endpoint: Endpoint, relay: RelayClient | None) -> Transport:
    from dirac_wms.wire.transport import Connection

    return Connection(endpoint, relay=relay)


def _work(
    config: PilotConfig, scratch: str, fault: str, connect: Callable[[], Transport], swept: list[str]
) -> tuple[str, bool]:
    # The trial runs while the rest is loaded.
    wanted = Confinement(**(config.isolation or {})).method
    choice = begin_choosing(wanted) if wanted in ("auto", *SANDBOX_METHODS) else None
    # Loaded only now, so that the guardian holds none of this in its memory.
    import logging

    from dirac_wms.pilot.log_upload import open_log_buffer
    from dirac_wms.pilot.pilot import Pilot
    from dirac_wms.pilot.startup.node_check import Prepared

    log_buffer = open_log_buffer()
    for folder in swept:
        logging.getLogger(__name__).info("Swept %s, which a killed pilot had left", folder)
    _allow_descriptors(256 + 12 * (config.cores or len(os.sched_getaffinity(0))))
    prepared = Prepared(config, scratch, choice() if choice else None, fault)
    return Pilot(config, scratch, connect, prepared, log_buffer).run()


def _prepare_descriptors() -> None:
    """The first three are open, so that no log takes their numbers, and payloads inherit no others."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2:
            with contextlib.suppress(OSError):
                os.set_inheritable(descriptor, False)


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard), hard))
