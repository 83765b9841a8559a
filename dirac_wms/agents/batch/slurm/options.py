"""The sbatch options in a CE's `directives` and `environment`, where the agent has to go by them too."""

import copy
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field

from dirac_wms.agents.batch.slurm import units
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import BadInput

# To sbatch these outrank a script's directives. Of two for one option, the later counts.
VARIABLES = {
    "SBATCH_PARTITION": "partition",
    "SBATCH_ACCOUNT": "account",
    "SBATCH_QOS": "qos",
    "SBATCH_CLUSTERS": "clusters",
    "SLURM_CLUSTERS": "clusters",
    "SBATCH_CONSTRAINT": "constraint",
    "SBATCH_TIMELIMIT": "time",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_MEM_PER_CPU": "mem-per-cpu",
    "SBATCH_MEM_PER_GPU": "mem-per-gpu",
    "SBATCH_GRES": "gres",
    "SBATCH_GPUS": "gpus",
    "SBATCH_GPUS_PER_NODE": "gpus-per-node",
    "SBATCH_GPUS_PER_TASK": "gpus-per-task",
    "SBATCH_ARRAY_INX": "array",
    "SBATCH_WAIT": "wait",
}
MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
GPUS = ("gpus", "gpus-per-node", "gpus-per-task")
# With these, one submission isn't one job in the queue.
REFUSED = ("array", "wait", "wrap", "test-only")

_SHORT = {
    "p": "partition",
    "A": "account",
    "q": "qos",
    "M": "clusters",
    "C": "constraint",
    "t": "time",
    "c": "cpus-per-task",
    "G": "gpus",
    "a": "array",
    "W": "wait",
    "Q": "quiet",
}
# They would take the job's id out of the reply, or change its form.
_DROPPED = ("quiet", "parsable")
_FLAGS = ("wait", "test-only", *_DROPPED)
_LONG = {*VARIABLES.values(), *_SHORT.values(), *REFUSED, *_DROPPED}
_GPU_COUNT = re.compile(r"(?:([^:]+):)??(\d+)", re.ASCII)


@dataclass(slots=True)
class SiteOptions:
    values: dict[str, str] = field(default_factory=dict)  # by long name
    others: list[str] = field(default_factory=list)  # directives that are passed on as they are
    gpu_type: str = ""
    gpus: int = 0


def read(settings: CeSettings) -> tuple[CeSettings, SiteOptions]:
    """The settings as those options change them, and the options. Raises BadInput."""
    site = SiteOptions(
        {
            name: value
            for name, value in (("partition", settings.queue), ("account", settings.account))
            if value
        }
    )
    try:
        for directive in settings.directives:
            _take(directive, site)
        site.values |= from_variables(settings.environment)
        if refused := [name for name in REFUSED if name in site.values]:
            raise ValueError(
                f"sbatch's --{refused[0]} can't be used, since each submission must queue one job"
            )
        _take_gpus(site)
        return _applied(settings, site), site
    except ValueError as error:
        raise BadInput(f"CE {settings.name}: {error}") from None


def from_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {option: variables[name] for name, option in VARIABLES.items() if variables.get(name)}


def quote(text: str) -> str:
    """As sbatch reads a directive, where a backslash escapes inside quotes too."""
    if re.fullmatch(r"[\w/.,+=@:-]*", text):
        return text
    return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def _take(directive: str, site: SiteOptions) -> None:
    try:
        words = shlex.split(directive, comments=True)
    except ValueError as error:
        raise ValueError(f"can't read the directive {directive[:200]!r}: {error}") from None
    rest, left = [], iter(words)
    for word in left:
        if word.startswith("--"):
            given, _, value = word[2:].partition("=")
            name = _long_name(given)
        else:
            name, value = _SHORT.get(word[1:2], "") if word.startswith("-") else "", word[2:]
        if not name:
            rest.append(word)
        elif name not in _FLAGS and not (value := value or next(left, "")):
            raise ValueError(f"--{name} has no value in the directive {directive[:200]!r}")
        elif name not in _DROPPED:
            site.values[name] = value
    if rest:
        site.others.append(directive if rest == words else " ".join(map(quote, rest)))


def _long_name(given: str) -> str:
    """sbatch takes any beginning that is only one option's."""
    if given in _LONG:
        return given
    meant = [name for name in _LONG if name.startswith(given)]
    return meant[0] if len(meant) == 1 and len(given) > 2 else ""


def _take_gpus(site: SiteOptions) -> None:
    """Leaves under `gres` only what isn't a GPU."""
    asked = [site.values[name] for name in GPUS if name in site.values]
    kinds = [each.removeprefix("gres:") for each in site.values.pop("gres", "").split(",") if each]
    gpus = [each for each in kinds if each.partition(":")[0] == "gpu"]
    if others := [each for each in kinds if each not in gpus]:
        site.values["gres"] = ",".join(others)
    asked += [each.partition(":")[2] or "1" for each in gpus]
    if len(asked) > 1 or "," in "".join(asked):
        raise ValueError("the directives ask for GPUs twice; give each type a CE of its own")
    for text in asked:
        found = _GPU_COUNT.fullmatch(text)
        site.gpu_type, site.gpus = (found[1] or "", int(found[2])) if found else (text, 1)


def _applied(settings: CeSettings, site: SiteOptions) -> CeSettings:
    def number(name: str, parsed: int | None) -> int:
        if parsed is None:
            raise ValueError(f"can't read --{name}={site.values[name][:100]}")
        return parsed

    values, changed = site.values, copy.copy(settings)
    changed.queue, changed.account = values.get("partition", ""), values.get("account", "")
    changed.gpus = site.gpus or settings.gpus
    if "time" in values:
        changed.lifetime_seconds = number("time", units.seconds(values["time"])) or settings.lifetime_seconds
    if cores := values.get("cpus-per-task"):
        changed.slots = number("cpus-per-task", int(cores) if cores.isdecimal() and int(cores) else None)
    sizes = {name: number(name, units.megabytes(values[name])) for name in MEMORY if name in values}
    if len(sizes) > 1:
        raise ValueError(f"sbatch takes only one of --{' and --'.join(sizes)}")
    changed.memory_mb = sizes.get("mem") or settings.memory_mb
    changed.__post_init__()
    return changed
