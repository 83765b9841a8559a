"""A job template."""

from typing import Self

from dirac_wms.drmaa import const, helpers
from dirac_wms.drmaa.helpers import Attribute


class Template:
    """The attributes, without the session that a JobTemplate needs."""

    HOME_DIRECTORY, WORKING_DIRECTORY, PARAMETRIC_INDEX = helpers.HOME, helpers.WORKING, helpers.INDEX

    remoteCommand = Attribute(const.REMOTE_COMMAND, helpers.line, "")
    args = Attribute(const.V_ARGV, helpers.words, list[str]())
    jobEnvironment = Attribute(const.V_ENV, helpers.variables, dict[str, str]())
    jobName = Attribute(const.JOB_NAME, helpers.label, "")
    jobSubmissionState = Attribute(const.JS_STATE, helpers.state, const.SUBMISSION_STATE_ACTIVE)
    jobCategory = Attribute(const.JOB_CATEGORY, helpers.label, "")
    nativeSpecification = Attribute(const.NATIVE_SPECIFICATION, helpers.text, "")
    email = Attribute(const.V_EMAIL, helpers.words, list[str]())
    blockEmail = Attribute(const.BLOCK_EMAIL, helpers.flag, False)

    workingDirectory = Attribute(const.WD, helpers.folder, "")
    inputPath = Attribute(const.INPUT_PATH, helpers.stream, "")
    outputPath = Attribute(const.OUTPUT_PATH, helpers.stream, "")
    errorPath = Attribute(const.ERROR_PATH, helpers.stream, "")
    joinFiles = Attribute(const.JOIN_FILES, helpers.flag, False)
    transferFiles = Attribute(const.TRANSFER_FILES, helpers.streams, "")

    startTime = Attribute(const.START_TIME, helpers.timestamp, "")
    deadlineTime = Attribute(const.DEADLINE_TIME, helpers.timestamp, "")
    hardWallclockTimeLimit = Attribute(const.WCT_HLIMIT, helpers.limit, 0)
    softWallclockTimeLimit = Attribute(const.WCT_SLIMIT, helpers.limit, 0)
    hardRunDurationLimit = Attribute(const.DURATION_HLIMIT, helpers.limit, 0)
    softRunDurationLimit = Attribute(const.DURATION_SLIMIT, helpers.limit, 0)

    _is_deleted = False

    @property
    def attributeNames(self) -> list[str]:
        """The C binding's names of those that take a single value."""
        attributes = (each for each in vars(Template).values() if isinstance(each, Attribute))
        return [each.name.decode() for each in attributes if each.is_scalar]

    def delete(self) -> None:
        """It can't be submitted afterwards. Its jobs go on."""
        self._is_deleted = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.delete()
