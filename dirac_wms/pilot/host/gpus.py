"""Which GPUs this process was given, and how to tell a payload which of them are its own."""

from __future__ import annotations

import functools
import glob
import os
import re
from collections.abc import Mapping, Sequence

from dirac_wms.pilot.host.batch_facts import ad_value, text_of

NVIDIA, AMD, INTEL = "nvidia", "amd", "intel"
_CUDA, _ROCR, _LEVEL_ZERO = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"
# On AMD's GPUs the first of these that is set chooses among the devices that ROCR has left.
_ABOVE_ROCR = ("HIP_VISIBLE_DEVICES", _CUDA, "GPU_DEVICE_ORDINAL")
_OWN_VARIABLES = {NVIDIA: (_CUDA,), AMD: (_ROCR, _ABOVE_ROCR[0]), INTEL: (_LEVEL_ZERO,)}
_PCI_VENDORS = {AMD: "0x1002", INTEL: "0x8086"}
_CONTAINER_OPTIONS = {NVIDIA: ["--nv"], AMD: ["--rocm"], INTEL: ["--bind", "/dev/dri"]}
# Slurm's and CUDA's ways to say "none".
_NONE = ("NoDevFiles", "-1")


class Gpus:
    """`root` is where the node's /dev and /sys are."""

    def __init__(self, environment: Mapping[str, str], root: str = "") -> None:
        self._environment = environment
        self._root = root
        self._vendor = self._find_vendor()

    def names(self, asked: int | None, in_batch: bool = False) -> list[str]:
        """At most `asked`. Where nothing lists them, a batch job has those that it can open."""
        if (listed := self._listed()) is not None:
            return listed[:asked]
        if asked is None:
            # AMD's and Intel's may well be part of the processor.
            asked = self._count(NVIDIA)
        elif in_batch:
            asked = min(asked, self._count(self._vendor))
        return list(map(str, range(asked)))

    def variables(self, names: Sequence[str]) -> dict[str, str]:
        """For a payload that is to see only these."""
        if self._vendor == AMD:
            left = ",".join(map(str, range(len(names))))
            return {_ROCR: ",".join(names), **dict.fromkeys(_ABOVE_ROCR, left)}
        if self._vendor == INTEL:
            # An empty mask would hide nothing.
            chosen = {_LEVEL_ZERO: ",".join(names)} if names else {"ONEAPI_DEVICE_SELECTOR": "!*:gpu"}
            return {_CUDA: "", **chosen}
        return {_CUDA: ",".join(names)}

    @property
    def container_options(self) -> list[str]:
        return _CONTAINER_OPTIONS[self._vendor]

    def _find_vendor(self) -> str:
        """Unless it is told the make, Slurm sets every vendor's variable. So the hardware decides too."""
        named = [each for each, names in _OWN_VARIABLES.items() if any(map(self._environment.get, names))]
        fitted = [each for each in _OWN_VARIABLES if self._count(each)]
        if os.path.exists(f"{self._root}/proc/driver/nvidia"):
            # Its device files may be made on first use.
            fitted.insert(0, NVIDIA)
        if named == [NVIDIA] and NVIDIA not in fitted and AMD in fitted:
            return AMD
        return next(iter([*(each for each in named if each in fitted), *named, *fitted]), NVIDIA)

    def _listed(self) -> list[str] | None:
        environment = self._environment
        if self._vendor == AMD:
            upper = next((_split(environment[name]) for name in _ABOVE_ROCR if name in environment), None)
            if _ROCR in environment:
                return _chosen_among(_split(environment[_ROCR]), upper)
            if upper is not None:
                return upper
        elif self._vendor == INTEL and environment.get(_LEVEL_ZERO):
            return _split(environment[_LEVEL_ZERO])
        elif _CUDA in environment:
            return _split(environment[_CUDA])
        if not (assigned := self._assigned()):
            return None
        # Where a control group hides the other devices, a runtime numbers those that are left from 0.
        is_renumbered = len(assigned) == self._count(self._vendor) and all(map(str.isdigit, assigned))
        return list(map(str, range(len(assigned)))) if is_renumbered else assigned

    def _assigned(self) -> list[str]:
        """By the batch system's own names for them, such as gpu2, CUDA2 or node7-gpu2."""
        environment = self._environment
        # The site names the resource: gpu, gpu_card, GPU...
        maps = [value for name, value in environment.items() if re.fullmatch(r"SGE_HGR_(?i:n?gpu)\w*", name)]
        texts = (
            *maps,
            environment.get("SGE_GPU", ""),
            environment.get("SLURM_JOB_GPUS", ""),
            text_of(environment.get("PBS_GPUFILE", "")),
            ad_value(text_of(environment.get("_CONDOR_MACHINE_AD", "")), "AssignedGPUs"),
        )
        words = next(filter(None, map(_split, texts)), [])
        names = (word if word.startswith(("GPU-", "MIG-")) else re.sub(r".*\D", "", word) for word in words)
        return list(dict.fromkeys(filter(None, names)))

    def _count(self, vendor: str) -> int:
        """The devices that this process may open."""
        root = self._root
        if vendor == NVIDIA:
            devices = glob.glob(f"{root}/dev/nvidia[0-9]*")
        elif vendor == AMD and not os.path.exists(f"{root}/dev/kfd"):
            devices = []
        else:
            devices = [
                path
                for path in glob.glob(f"{root}/dev/dri/renderD*")
                if text_of(f"{root}/sys/class/drm/{os.path.basename(path)}/device/vendor").strip()
                == _PCI_VENDORS[vendor]
            ]
        return sum(os.access(path, os.R_OK | os.W_OK) for path in devices)


@functools.cache
def own() -> Gpus:
    return Gpus(os.environ)


def _split(text: str) -> list[str]:
    """A list ends at a word for none, and a device that is named twice is still one."""
    words = text.replace(",", " ").split()
    end = next((place for place, word in enumerate(words) if word in _NONE), len(words))
    return list(dict.fromkeys(words[:end]))


def _chosen_among(devices: list[str], upper: list[str] | None) -> list[str]:
    """Slurm gives both variables the same list, which then isn't meant as places in the other."""
    if not upper or upper == devices:
        return devices
    by_word = {str(place): name for place, name in enumerate(devices)}
    by_word.update({name: name for name in devices if not name.isdigit()})
    return [by_word[word] for word in upper if word in by_word]
