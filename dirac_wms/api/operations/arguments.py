"""Types of arguments, with their limits."""

from typing import Annotated

from msgspec import Meta

from dirac_wms.core.limits import MB, NAME_CHARACTERS, PAGE_ROWS, QUANTITY

Id = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Ids = tuple[int | str, ...]
Name = Annotated[str, Meta(max_length=NAME_CHARACTERS)]
Sentence = Annotated[str, Meta(max_length=4096)]
Seconds = Annotated[float, Meta(ge=0, le=QUANTITY)]
Rows = Annotated[int, Meta(ge=1, le=PAGE_ROWS)]

# The longest that a user's or an agent's call is held.
MAX_WAIT_SECONDS = 60
# The largest file that an operation returns whole.
WHOLE_FILE_BYTES = 32 * MB
