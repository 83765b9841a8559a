"""How a batch system can fail. Messages keep the system's own words."""

from dirac_wms.core.errors import WmsError


class BatchError(WmsError):
    """The system didn't do as asked, or didn't say. It may do so later."""

    code = "batch_error"


class Rejected(BatchError):
    """It certainly wasn't done: the system refused, or the command couldn't be started."""

    code = "batch_rejected"


class Uncertain(BatchError):
    """It may have been done. After a submission, look for the job by name and never repeat it."""

    code = "batch_uncertain"


class LoginNeeded(Rejected):
    """Nothing was tried, and nothing can be until a person logs in. It is nobody's failure."""

    code = "batch_login_needed"


class CutOff(Uncertain):
    """The connection that a person opened was lost during a command. It is nobody's failure."""

    code = "batch_cut_off"
