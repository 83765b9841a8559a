"""Says what keeps a job from running, by the Match Maker's own filter, limits and order."""

from dirac_wms.services.why.explainer import Explainer
from dirac_wms.services.why.records import Explanation
from dirac_wms.services.why.submit_warnings import SubmitWarnings

__all__ = ["Explainer", "Explanation", "SubmitWarnings"]
