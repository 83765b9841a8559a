"""Says in our own attributes what DIRAC's, gLite's and AliEn's ask for, so that the rest reads only ours."""

import re
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import replace

from dirac_wms.core.pacing import paced
from dirac_wms.jdl import alien, names, values
from dirac_wms.jdl.classads.expressions import Budget
from dirac_wms.jdl.fields import Entries, setting, texts_of
from dirac_wms.jdl.placeholders import text_of
from dirac_wms.jdl.subjobs import parameters
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.source import Warnings, brief

COMMA_LISTS = ("InputSandbox", "OutputSandbox", "InputData", "OutputData")
# A comma in a glob's brackets or in a placeholder separates nothing, nor does that of AliEn's option.
_KEPT_WHOLE = r"\[[^\]]{0,255}\]|#alien[^#\s]{1,255}#|,nodownload"
# An item comes in pieces, since a match takes memory for each repetition and stops every other thread.
_PIECE = re.compile(rf"(?:{_KEPT_WHOLE}|[^,]){{1,1000}}")
_OUTPUT_DATA_PIECE = re.compile(rf"(?:{_KEPT_WHOLE}|[^,;]){{1,1000}}")
_GLOB = re.compile(r"[*?\[]")

# A rule gets all of a job's attributes, and gives those that it sets.
Rule = Callable[[Mapping[str, tree.Entry], Warnings], Entries]


def _grid_ce(job: Mapping[str, tree.Entry], warnings: Warnings) -> Entries:
    """DIRAC names a CE apart from its site."""
    entry = job["GridCE"]
    ces, sites = texts_of(entry), texts_of(job.get("Site"))
    if not ces:
        return {}
    if len(ces) > 1 or "CEName" in job or ("/" not in ces[0] and (len(sites) != 1 or "," in sites[0])):
        warnings.refuse(entry.place, 'GridCE needs one CE and its one Site: write CEName = "site/ce"')
        return {}
    name = ces[0] if "/" in ces[0] else f"{sites[0]}/{ces[0]}"
    return {"CEName": tree.Entry("CEName", tree.Text(name), entry.place)}


# Each rule with the attributes that call for it, and the others that it reads or sets.
_RULES: tuple[tuple[Rule, tuple[str, ...], tuple[str, ...]], ...] = (
    (_grid_ce, ("GridCE",), ("Site", "CEName")),
    (alien.outputs, alien.OUTPUTS, alien.OUTPUT_SETTINGS),
    (alien.variables, ("JDLVariables",), ("Environment",)),
)


class Translation:
    """`root` has the file's own attributes, translated."""

    def __init__(self, entries: Entries, dialect: str, edition: int, warnings: Warnings) -> None:
        self._edition = edition
        self._warnings = warnings
        self._budget = Budget()
        self._custom = self._declared(entries)
        # DIRAC's Job class gives each sequence an attribute of the same name.
        self._custom |= parameters.sequences(entries).keys() & {"firstevent", "replaceoutput"}
        self._written: Entries = {}
        self._written = self._respelt(entries, set())
        self.root = dict(self._written)
        self._derived: dict[Rule, Entries] = {}
        # A node that sets none of these can take what a rule made of the root.
        self._read = {rule: {*askers, *others} for rule, askers, others in _RULES}
        for name in texts_of(self._written.get("JDLVariables")):
            self._read[alien.variables] |= {names.key(name), name.lower()}
        for rule, askers, _ in _RULES:
            if not self._written.keys().isdisjoint(askers):
                self._derived[rule] = rule(self._written, warnings)
                self.root |= self._derived[rule]
        shipper = self.root.get("InputSandbox") or self.root.get("Nodes")
        if shipper and dialect == "dirac" and edition > 1:
            implied = tree.Entry("UnpackInputSandbox", tree.Constant("true"), shipper.place, "implied")
            self.root.setdefault(implied.name, implied)
        if edition == 1 and (fan_in := self.root.get("MergeFanIn")):
            # The jobs of its tree are stored.
            implied = tree.Entry("MergeAssociative", tree.Constant("true"), fan_in.place, "implied")
            self.root[implied.name] = implied

    def node(self, entries: Entries) -> Entries:
        """A node's own attributes, with those that it can't take from the translated root."""
        own = self._respelt(entries, self._declared(entries))
        job, found = ChainMap(own, self._written), dict(own)
        for rule, askers, others in _RULES:
            if self._read[rule].isdisjoint(own) or not any(key in job for key in askers):
                continue
            derived = rule(job, self._warnings)
            for key, entry in self._derived.get(rule, {}).items():
                derived.setdefault(key, job.get(key) or replace(entry, value=tree.Text("")))
            for entry in (*derived.values(), *(job[key] for key in (*askers, *others) if key in job)):
                self._budget.spend(len(tree.show(entry.value)) // 20, entry.place)
            found |= derived
        return found

    def _declared(self, entries: Entries) -> set[str]:
        """The names in CustomAttributes, in lower case."""
        declared = (setting(entries, "CustomAttributes") or ()) if self._edition > 1 else ()
        for name in declared:
            if not names.may_be_custom(name):
                cause = f"CustomAttributes can't take {name}, which has its own meaning: rename yours"
                self._warnings.refuse(entries["CustomAttributes"].place, cause)
        return {name.lower() for name in declared if names.may_be_custom(name)}

    def _respelt(self, entries: Entries, custom: set[str]) -> Entries:
        found = {}
        for key, entry in entries.items():
            if key.lower() in custom or key.lower() in self._custom or names.since(key) > self._edition:
                found[key.lower()] = replace(entry, role="custom")
            elif self._edition == 1:
                # Then ExecutionEnvironment was only another name, and wasn't decoded.
                found[key] = replace(entry, name=key) if key == "Environment" else entry
            else:
                found[key] = as_list(key, entry)
        base = found.get("InputSandboxBaseURI") or self._written.get("InputSandboxBaseURI")
        if "InputSandbox" in found and base and (uri := setting({base.name: base}, base.name)):
            found["InputSandbox"] = self._below(uri, found["InputSandbox"])
        return found

    def _below(self, uri: str, sandbox: tree.Entry) -> tree.Entry:
        """gLite finds relative entries below InputSandboxBaseURI."""
        items = []
        for item in values.flat(sandbox.value):
            text = text_of(item)
            is_reference = not isinstance(item, tree.Text) and text.lower().startswith("root.")
            if text and not (is_reference or text.startswith(("/", "file://")) or values.is_remote(text)):
                if values.is_remote(uri) and _GLOB.search(text):
                    cause = f"the pattern {brief(text)} can't be matched at {brief(uri)}: name each file"
                    self._warnings.refuse(sandbox.place, cause)
                self._budget.spend(len(uri) // 20, sandbox.place)
                item = tree.Text(f"{uri.removesuffix('/')}/{text}")
            items.append(item)
        return replace(sandbox, value=tree.List(tuple(items)))


def _items(text: str, piece: re.Pattern[str]) -> list[str]:
    spans: list[tuple[int, int]] = []
    for found in paced(piece.finditer(text)):
        is_sequel = spans and spans[-1][1] == found.start()
        spans.append((spans.pop()[0] if is_sequel else found.start(), found.end()))
    return [text[start:end] for start, end in spans]


def as_list(key: str, entry: tree.Entry) -> tree.Entry:
    """For DIRAC, one string with commas is a list. The items of a list are left whole."""
    is_encoded = entry.name.lower() == names.ENCODED_ENVIRONMENT
    if not (isinstance(entry.value, tree.Text) and (is_encoded or key in COMMA_LISTS)):
        return entry
    items = _items(entry.value.value, _OUTPUT_DATA_PIECE if key == "OutputData" else _PIECE)
    if items in ([], [entry.value.value]) or (is_encoded and not all("=" in item for item in items)):
        return entry
    return replace(entry, value=tree.literal([item.strip() for item in items]))
