"""Draws a campaign from a seed, and writes its JDL."""

import json
import random
import re
import sys
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path, PurePosixPath

from tests.differential.work import WRITERS

WORK = Path(__file__).with_name("work.py")
OTHER_EVENT = 9999
# It adds the numbers in its inputs, which is what its own output holds too.
ADD = """#!/bin/sh
while read -r path; do cat "$path"; echo; done < "$DIRAC_WMS_INPUT_LIST" |
    awk '{s += $1} END {print s + 0}' > total.txt
[ -z "$1" ] || echo 5 > "$1"
"""


def listed(items):
    return "{" + ", ".join(json.dumps(item, ensure_ascii=False) for item in items) + "}"


@dataclass
class Campaign:
    seed: int
    split: str
    shares: list  # each subjob's events
    outputs: dict  # formats by name
    sandbox: list
    catalogue: list
    merge: str  # none, built-in or program
    merged_to_catalogue: bool
    fan_in: int
    min_success: float
    fatal: list
    rejected: list
    log_bytes: int
    by_product: str
    attributes: list = field(default_factory=list)
    block: str = ""  # `value` or `node`, if it is one block of a combined campaign

    @property
    def is_measured(self):
        """The server then chooses the shares."""
        return self.seed % 20 == 15

    @property
    def added_events(self):
        """Those of the last shares, which come by `extend`."""
        return sum(map(len, self.shares[(len(self.shares) + 1) // 2 :])) if self.seed % 20 == 5 else 0

    @property
    def home(self):
        return f"/differential/{self.seed}" + "/own" * (self.block == "value")

    @property
    def other_home(self):
        """That of the second value, which has only OTHER_EVENT."""
        return f"/differential/{self.seed}/other"

    def fetched(self, folder):
        """Where its output is, in the parent's folder."""
        return next(folder.glob("*own")) if self.block else folder

    @property
    def is_open(self):
        """Half of its files then come one by one, after it has begun."""
        return self.split == "files" and self.seed % 2 == 0 and not self.block

    @property
    def surviving(self):
        """The events of the subjobs that succeed."""
        return [share for share in self.shares if set(share).isdisjoint(self.fatal)]

    def write(self, folder):
        """Returns the JDL file, and the local files that must be put in `raw/` first."""
        plan = {key: getattr(self, key) for key in ("outputs", "fatal", "rejected", "log_bytes")}
        (folder / "plan.json").write_text(json.dumps(plan))
        (folder / "add.sh").write_text(ADD)
        lines = [
            f'Executable = "{sys.executable}"; InputSandbox = {listed([str(WORK), "plan.json"])};',
            f'OutputPath = "{self.home}/made"; HoldOnFailures = false;',
            self._split(),
            *(f"{key} = {self._entries(names)};" for key, names in self._declared().items() if names),
            *self.attributes,
        ]
        if self.seed % 17 == 1:
            lines.append('CheckpointFiles = "state"; CheckpointExitCode = 85; Environment = "STOP_ONCE=1";')
        lines += ["Speculate = true;"] * (self.seed % 4 == 1)
        if self.merge != "none":
            lines.append(
                f"Merge = true; MergeFanIn = {self.fan_in}; MinSuccessFraction = {self.min_success};"
            )
        if self.merge == "program":
            lines.append(f'MergeExecutable = "add.sh"; MergeArguments = "{self.by_product}";')
            lines += ["MergeAssociative = true;"] * (self.seed % 3 > 0)
        (folder / "job.jdl").write_text(self._as_block("\n".join(lines)))
        (folder / "raw").mkdir()
        for event in chain(*self.shares) if self.split == "files" else ():
            (folder / "raw" / f"{event:05}.in").write_text(f"{event}\n")
        return folder / "job.jdl", sorted((folder / "raw").iterdir())

    def _as_block(self, text):
        if self.block == "node":
            of_root = re.compile(r"(?:HoldOnFailures|Speculate) = \w+;")
            root = of_root.findall(text) + ["Dependencies = {own, last};"] * (self.min_success == 1)
            nodes = f'Nodes = [last = [Executable = "/bin/true"]; own = [{of_root.sub("", text)}]];'
            return " ".join([*root, nodes])
        if self.block == "value":
            text = text.replace(self.home, f"/differential/{self.seed}/%s") + "Parameters = {own, other};"
            for key, other in (("FirstEvent", OTHER_EVENT), ("NbEvents", 1)):
                own = rf"{key} = %(Own{key})s; Parameters.Own{key} = {{\1, {other}}}"
                text = re.sub(rf"\b{key} = (\d+)", own, text)
        return text

    def _declared(self):
        declared = {"OutputSandbox": self.sandbox, "OutputData": self.catalogue}
        if self.merged_to_catalogue:
            names = ["total.txt"] if self.merge == "program" else self.catalogue
            declared["MergeOutputData"] = [f"LFN:{self.home}/merged/{PurePosixPath(n).name}" for n in names]
        return declared

    def _entries(self, names):
        """Only a glob may match nothing."""
        is_optional = self.rejected and not names[0].startswith("LFN:")
        return listed(name.replace(".", "*.", 1) if is_optional else name for name in names)

    def _split(self):
        run, first, size = "-S work.py plan.json", self.shares[0][0], len(self.shares[0])
        if self.split == "events":
            sizes = f"FirstEvent = {first}; NbEvents = {sum(map(len, self.shares)) - self.added_events}"
            sizes += f"; EventsPerJob = {size}" * (not self.is_measured)
            return f'Arguments = "{run} range %(FirstEvent)s %(NbEvents)s"; Splittable = true; {sizes};'
        if self.split == "files":
            split = f'InputData = "{self.home}/raw/*.in"; FilesPerJob = {size};'
            return f'Arguments = "{run} files"; {split}' + "OpenEnded = true;" * self.is_open
        if self.split == "production":
            last = self.shares[-1][0]
            return f'Arguments = "{run} list #alien_counter#"; Split = "production:{first}-{last}";'
        words = [" ".join(map(str, share)) for share in self.shares]
        if self.split == "parameters":
            return f'Arguments = "{run} list %s"; Parameters = {listed(words)};'
        nodes = ", ".join(f'[Arguments = "{run} list {text}"]' for text in words)
        return f'Type = "Collection"; Nodes = {{{nodes}}};'


def draw(seed):
    dice = random.Random(seed)
    split = ("events", "files", "parameters", "production", "nodes")[seed % 5]
    first, size = dice.choice([0, 7, 400]), 1 if split == "production" else dice.randint(1, 4)
    events = list(range(first, first + dice.randint(1, 12 if size == 1 else 6 * size)))
    shares = [events[start : start + size] for start in range(0, len(events), size)]
    merge = dice.choice(["built-in"] * 4 + ["program"] * 2 + ["none"] * (split != "events"))
    kinds = ["txt"] if merge == "program" else dice.sample(sorted(WRITERS), dice.randint(1, 4))
    places = ["", "", "d/", "out/a b/", "é/"]
    outputs = {f"{dice.choice(places)}{dice.choice(['o', 'hits 2'])}.{kind}": kind for kind in kinds}
    routes = {name: dice.choice(["sandbox", "sandbox", "catalogue", "both"]) for name in outputs}
    catalogue = [name for name in outputs if routes[name] != "sandbox"]
    # Some subjobs select nothing, and some fail.
    rejected = list(chain(*dice.sample(shares, dice.choice([0, 0, 1, len(shares) // 2, len(shares)]))))
    fatal = dice.sample(events, min(len(events), dice.choice([0, 0, 0, 1, 2])))
    return Campaign(
        seed=seed,
        split=split,
        shares=shares,
        outputs=outputs,
        sandbox=[name for name in outputs if routes[name] != "catalogue"],
        catalogue=catalogue,
        merge=merge,
        merged_to_catalogue=merge != "none" and bool(catalogue) and dice.random() < 0.5,
        fan_in=dice.choice([0, 2, 2, 3]),
        min_success=dice.choice([1, 0.5, 0.5]),
        # Probes, and the parts of a sample, have rules of their own for failures.
        fatal=[] if seed % 10 == 5 else fatal,
        rejected=rejected,
        log_bytes=dice.choice([0, 0, 0, 400_000]),
        by_product=dice.choice(["", "merge.log", "count.txt"]),
        attributes=dice.choice([[], [], ['CEName = "north/local";'], ['OutputSE = "south-disk";']]),
        block="value" if seed % 20 in (10, 11) else "node" if seed % 50 in (20, 21, 22, 23) else "",
    )
