"""Traces files, exports the trace as W3C PROV-JSON, and makes lost files again."""

import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

from dirac_wms.client.session import Session

Record = Mapping[str, Any]
_VOCABULARY = "urn:dirac-wms:"


def trace(session: Session, name: str, depth: int = 0) -> dict[str, Any]:
    """`Files`, `Attempts`, `JDLs` and `Complete`, as the operation `getProvenance` gives them."""
    return dict(session.call("getProvenance", name=name, depth=depth))


def remake(
    session: Session, names: Sequence[str], allow_changed: bool = False, dry_run: bool = False
) -> dict[str, Any]:
    """`Jobs` and `Intact`, as the operation `remakeData` gives them. It doesn't wait for the jobs."""
    return dict(
        session.call_once("remakeData", names=list(names), allowChanged=allow_changed, dryRun=dry_run)
    )


def command_text(details: Record) -> str:
    words = shlex.join([details["Executable"], *details["Arguments"]]) if details["Executable"] else ""
    return f"{words} {details['ShellArguments']}".strip() or "the built-in merge"


def prov_json(traced: Record, server_url: str) -> dict[str, Any]:
    """Identifiers are below the server's URL, so the documents of several servers can be combined."""
    document = _Document()
    for file in traced["Files"]:
        about = {"prov:type": _term("File"), "prov:label": file["Name"], "wms:state": file["State"]}
        about |= {"wms:sha256": file["SHA256"], "wms:adler32": file.get("Adler32"), "wms:size": file["Size"]}
        document.add("entity", _file_id(file), about)
        if file["MadeBy"]:
            document.made(_file_id(file), _attempt_id(file["MadeBy"]))
    for jdl in traced["JDLs"]:
        about = {"prov:type": {"$": "prov:Plan", "type": "xsd:QName"}, "prov:value": jdl["JDL"]}
        document.add("entity", _plan_id(jdl["JobID"], jdl.get("Version", 1)), about)
    for attempt in traced["Attempts"]:
        _add_attempt(document, attempt)
    return {"prefix": {"wms": _VOCABULARY, "here": f"{server_url.rstrip('/')}/provenance/"}, **document.parts}


class _Document:
    def __init__(self) -> None:
        self.parts: dict[str, dict[str, Any]] = defaultdict(dict)

    def add(self, kind: str, identifier: str, about: Record) -> str:
        self.parts[kind][identifier] = {
            key: value for key, value in about.items() if value not in (None, "", [])
        }
        return identifier

    def relate(self, kind: str, **ends: str | None) -> None:
        self.add(kind, f"_:{kind}{len(self.parts[kind])}", {f"prov:{key}": end for key, end in ends.items()})

    def made(self, entity: str, activity: str) -> None:
        self.parts["activity"].setdefault(activity, {})
        self.relate("wasGeneratedBy", entity=entity, activity=activity)


def _add_attempt(document: _Document, attempt: Record) -> None:
    details, job_id = attempt.get("Details"), attempt["JobID"]
    about = {"prov:type": _term("Attempt"), "wms:job": job_id, "wms:attempt": attempt["Attempt"]}
    about |= {"wms:parent": attempt["ParentID"], "wms:version": attempt["Version"]}
    inputs = [_file_id(file) for file in attempt["InputFiles"]]
    for source in attempt["InputJobs"]:
        output = f"{_attempt_id(source)}/output"
        if output not in document.parts["entity"]:
            document.made(document.add("entity", output, {"prov:type": _term("Output")}), _attempt_id(source))
        inputs.append(output)
    if details:
        about |= {"prov:startTime": details["Started"], "prov:endTime": details["Ended"]}
        about |= {f"wms:{key[0].lower()}{key[1:]}": details[key] for key in ("Site", "WorkerNode", "BatchID")}
        about |= {
            "wms:ce": details["CE"],
            "wms:exitCode": details["ExitCode"],
            "wms:command": command_text(details),
        }
        about["wms:container"] = details["Container"]
        about["wms:environment"] = [f"{name}={value}" for name, value in details["Environment"].items()]
        for file in details["Sandbox"]:
            archive = {
                "prov:type": _term("Sandbox"),
                "prov:label": file["Name"],
                "wms:sha256": file["SHA256"],
            }
            inputs.append(document.add("entity", f"here:sandbox/{file['SHA256']}", archive))
        for url in details["URLs"]:
            inputs.append(document.add("entity", f"here:url/{quote(url, safe='')}", {"prov:location": url}))
    activity = document.add("activity", _attempt_id(attempt), about)
    for entity in inputs:
        document.relate("used", activity=activity, entity=entity)
    person = {"prov:label": attempt["Owner"], "wms:group": attempt["Group"]}
    owner = document.add("agent", f"here:owner/{quote(attempt['Owner'], safe='')}", person)
    plan = (
        _plan_id(attempt["ParentID"] or job_id, 1 if attempt["Repeats"] else attempt["Version"])
        if details
        else None
    )
    document.relate("wasAssociatedWith", activity=activity, agent=owner, plan=plan)
    if attempt["Repeats"]:
        document.parts["activity"].setdefault(_attempt_id(attempt["Repeats"]), {})
        document.relate("wasInformedBy", informed=activity, informant=_attempt_id(attempt["Repeats"]))


def _term(name: str) -> dict[str, str]:
    return {"$": f"wms:{name}", "type": "xsd:QName"}


def _file_id(file: Record) -> str:
    version = f"adler32-{file['Adler32']}" if "Adler32" in file else file["SHA256"] or "unknown"
    return f"here:file/{version}{quote(file['Name'])}"


def _plan_id(job_id: int, version: int) -> str:
    return f"here:jdl/{job_id}/{version}" if version > 1 else f"here:jdl/{job_id}"


def _attempt_id(attempt: Record) -> str:
    return f"here:job/{attempt['JobID']}/{attempt['Attempt']}"
