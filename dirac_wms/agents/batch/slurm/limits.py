"""What one job may ask of a cluster: the limits of its partitions, its nodes, the QOS and the association."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache

from dirac_wms.agents.batch.errors import BatchError
from dirac_wms.agents.batch.slurm import units
from dirac_wms.core.pilot_sizes import ResourceName
from dirac_wms.wire.messages import Resources

log = logging.getLogger(__name__)

Record = Mapping[str, str]

_MEMORY_LIMITS = ("MaxMemPerNode", "MaxMemPerCPU")
_SIZE_LIMITS = ("MaxTRES", "MaxTRESPerNode", "GrpTRES", "MaxTRESPU", "MaxTRESPA")
_ASSOCIATION = ("Account", "Partition", "QOS", "DefaultQOS", "MaxWall", "MaxTRESMins", *_SIZE_LIMITS[:3])
_QOS = ("Name", "Flags", "MaxWall", "MaxTRESMins", *_SIZE_LIMITS)


class Cluster:
    """One reading. `name` is empty for the local cluster, and `options` are sbatch's, by their long names."""

    def __init__(
        self, ask: Callable[[Sequence[str]], str], name: str, options: Record, user: Callable[[], str]
    ) -> None:
        self._ask = ask
        self._scontrol = [
            "scontrol",
            f"--clusters={name}" if name else "--local",
            "--all",
            "--oneliner",
            "show",
        ]
        self._options = options
        self._user = user

    @cached_property
    def config(self) -> Record:
        return dict(re.findall(r"^(\w+) *= (.*)", self._ask([*self._scontrol, "config"]), re.MULTILINE))

    @cached_property
    def partitions(self) -> list[Record]:
        """Those that are named, or the default one."""
        named = self._options.get("partition")
        return [
            each
            for each in self._show("partition", "PartitionName")
            if (each["PartitionName"] in named.split(",") if named else each.get("Default") == "YES")
        ]

    def cpus(self) -> int:
        return sum(_number(each, "TotalCPUs") for each in self.partitions)

    def time_limits(self) -> list[int]:
        """In seconds, all that apply to a job on one node, whatever its size."""
        limits = []
        for partition in self.partitions:
            qos, levels = self._levels(partition)
            if "PartitionTimeLimit" not in qos.get("Flags", ""):
                limits.append(units.seconds(partition.get("MaxTime", "")))
            limits.append(units.seconds(next((each["MaxWall"] for each in levels if each["MaxWall"]), "")))
            limits.append(_tres(levels, "MaxTRESMins").get("node", 0) * 60)
        return [each for each in limits if each]

    def resource_minutes(self, gpu_type: str) -> Iterator[tuple[ResourceName, int]]:
        """From MaxTRESMins, in each partition."""
        for partition in self.partitions:
            names: dict[str, ResourceName] = {"cpu": "cores", "gres/gpu": "gpus"}
            names[f"gres/gpu:{gpu_type}"] = "gpus"
            # Memory counts only where Slurm allots it.
            if "MEMORY" in self.config.get("SelectTypeParameters", "").upper():
                names["mem"] = "memory_mb"
            if "TRESBillingWeights" not in partition:
                names["billing"] = "cores"
            limits = _tres(self._levels(partition)[1], "MaxTRESMins")
            yield from ((names[name], most) for name, most in limits.items() if most and name in names)

    def grants(self, gpu_type: str) -> list[Resources]:
        """The most that a job can have of each node in each partition. Unknown memory is 0."""
        nodes = [each for each in self._show("node", "NodeName") if self._has_features(each)]
        found: list[Resources] = []
        for partition in self.partitions:
            levels = self._levels(partition)[1]
            caps = [_tres(levels, name) for name in _SIZE_LIMITS]
            if not any(_number(partition, name) for name in _MEMORY_LIMITS):
                partition = {**partition, **{name: self.config.get(name, "") for name in _MEMORY_LIMITS}}
            for node in nodes:
                if partition["PartitionName"] in node.get("Partitions", "").split(","):
                    found.append(_grant(node, partition, caps, gpu_type))
        return found

    def _has_features(self, node: Record) -> bool:
        """A constraint with brackets or counts is about several nodes, and rules none out here."""
        wanted, features = self._options.get("constraint", ""), node.get("AvailableFeatures", "").split(",")
        if not re.fullmatch(r"[\w.&,-]+|[\w.|-]+", wanted):
            return True
        return (any if "|" in wanted else all)(each in features for each in re.split("[&,|]", wanted))

    def _levels(self, partition: Record) -> tuple[Record, list[Record]]:
        """The job's QOS, and all that has limits for it. Of each limit, the first that is set counts."""
        associations, known = self._accounting
        here = [each for each in associations if each["Partition"] == partition["PartitionName"]]
        association = (here or [each for each in associations if not each["Partition"]])[:1]
        name = self._options.get("qos") or (_default_qos(association[0]) if association else "normal")
        qos, partitions_qos = known.get(name.lower(), {}), known.get(partition.get("QoS", "").lower(), {})
        first = [qos, partitions_qos] if "OverPartQOS" in qos.get("Flags", "") else [partitions_qos, qos]
        return qos, [each for each in (*first, *association) if each]

    @cached_property
    def _accounting(self) -> tuple[list[Record], dict[str, Record]]:
        """The associations that the job may get, and each QOS by name. Many sites keep these from users."""
        try:
            if self.config.get("AccountingStorageType") != "accounting_storage/slurmdbd":
                return [], {}
            known = {each["Name"]: each for each in self._table(["qos"], _QOS)}
            if not re.search("limits|safe|all", self.config.get("AccountingStorageEnforce", "")):
                return [], {
                    name: {**dict.fromkeys(_QOS, ""), "Flags": of["Flags"]} for name, of in known.items()
                }
            user, cluster = self._user(), f"cluster={self.config.get('ClusterName', '')}"
            if not (account := self._options.get("account", "").lower()):
                users = self._table(["user", user, "withassoc", cluster], ("User", "DefaultAccount"))
                account = users[0]["DefaultAccount"] if users else ""
            associations = self._table(["association", f"user={user}", cluster], _ASSOCIATION)
        except BatchError as error:
            _say_once(error.message)
            return [], {}
        return [each for each in associations if each["Account"] == account], known

    def _table(self, words: Sequence[str], columns: Sequence[str]) -> list[Record]:
        text = self._ask(["sacctmgr", "-nP", "show", *words, f"format={','.join(columns)}"])
        cells = (line.split("|") for line in text.splitlines())
        return [dict(zip(columns, each, strict=True)) for each in cells if len(each) == len(columns)]

    def _show(self, what: str, key: str) -> list[Record]:
        lines = [
            each for each in self._ask([*self._scontrol, what]).splitlines() if each.startswith(f"{key}=")
        ]
        # Free text, such as why a node is down, comes last. So the first of a name counts.
        return [dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", line))) for line in lines]


@lru_cache(maxsize=16)
def _say_once(complaint: str) -> None:
    log.info("Slurm doesn't show the limits of the QOS and the association: %s", complaint)


def _default_qos(association: Record) -> str:
    allowed = association["QOS"]
    return association["DefaultQOS"] or (allowed if allowed and "," not in allowed else "normal")


def _tres(levels: Sequence[Record], limit: str) -> dict[str, int]:
    return {name: n for each in reversed(levels) for name, n in units.tres(each.get(limit, "")).items()}


def _grant(node: Record, partition: Record, caps: Sequence[Mapping[str, int]], gpu_type: str) -> Resources:
    def least(amount: int, names: Iterable[str], *others: int) -> int:
        return min([amount, *filter(None, others), *(cap[n] for cap in caps for n in names if n in cap)])

    cores = _number(node, "CPUEfctv") or _number(node, "CPUTot")
    cores = least(cores, ["cpu"], _number(partition, "MaxCPUsPerNode"))
    # 1 is what Slurm assumes where the site has given no size.
    memory = _number(node, "RealMemory") - _number(node, "MemSpecLimit")
    # Slurm gives a job more CPUs until its memory is within MaxMemPerCPU.
    most = _number(partition, "MaxMemPerNode"), cores * _number(partition, "MaxMemPerCPU")
    kinds = re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(?:no_consume:)?(\d+)(?=[(,]|$)", node.get("Gres", ""))
    gpus = sum(int(count) for kind, count in kinds if gpu_type in ("", kind))
    return {
        "cores": cores,
        "memory_mb": least(memory, ["mem"], *most) if memory > 1 else 0,
        "disk_mb": 0,  # Slurm sets none aside for a job
        "gpus": least(gpus, ["gres/gpu", f"gres/gpu:{gpu_type}"]),
    }


def _number(record: Record, name: str) -> int:
    """0 for UNLIMITED and the like."""
    text = record.get(name, "")
    return int(text) if text.isdecimal() else 0
