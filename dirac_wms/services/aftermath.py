"""What a failed attempt says about its job's limits and about its node."""

from collections.abc import Mapping

from dirac_wms.services.resources import Resource


class Aftermath:
    def begin(self, resources: Mapping[int, Resource | None]) -> None:
        pass
