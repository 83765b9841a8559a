"""Why a job waits."""

from dirac_wms.api.operations.arguments import Id, Name, Sentence
from dirac_wms.api.operations.table import USERS, Context, Effect, Table
from dirac_wms.core.errors import BadInput
from dirac_wms.services.why import Explanation

table = Table()


@table.add(USERS, Effect.READS)
def get_why(
    c: Context, id: Id = 0, jdl: str = "", dialect: Name = "", file_name: Sentence = ""
) -> Explanation:
    """What keeps a job from running or, with no id, what would keep the jobs of a JDL."""
    if id:
        return c.wms.why.job(c.caller, id)
    if not jdl:
        raise BadInput("getWhy needs a job's id or a JDL")
    return c.wms.why.file(c.caller, jdl, dialect, file_name)
