"""Runs schemathesis against a server of its own on loopback."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from scripts.fuzzers.examples import furnished, server_log

_CHECKS = "not_a_server_error,response_schema_conformance,content_type_conformance"


def schemathesis(database_url: str | None, seconds: int) -> Iterator[str]:
    """What went wrong."""
    with furnished(database_url) as cluster:
        url, token = cluster.endpoint.url, cluster.endpoint.token
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{url}/api/v1/openapi.json"]
        command += ["--header", f"Authorization: Bearer {token}", "--checks", _CHECKS, "--warnings", "off"]
        # It could lock itself out.
        command += ["--exclude-operation-id-regex", "^((revoke|rotate)Token|(suspend|remove)User)$"]
        command += ["--phases", "coverage,fuzzing"]
        command += [
            "--max-time",
            str(seconds),
            "--max-examples",
            "30",
            "--continue-on-failure",
            "--no-shrink",
        ]
        hooks = Path(__file__).with_name("hooks.py")
        environment = cluster.env | {"SCHEMATHESIS_HOOKS": str(hooks), "PYTHONPATH": str(hooks.parents[2])}
        if subprocess.run(command, cwd=cluster.work, env=environment, check=False).returncode:
            yield "schemathesis has failed, as it says above"
        if "Traceback" in (log := server_log(cluster)):
            yield log
