"""A job template."""

from typing import Self

from dirac_wms.drmaa import const, helpers
from dirac_wms.drmaa.helpers import Attribute


class Template:
    """The attributes, without the session that a JobTemplate needs."""

    HOME_DIRECTORY, WORKING_DIRECTORY, PARAMETRIC_INDEX = helpers.HOME, helpers.WORKING, helpers.INDEX

    remoteCommand = Attribute(const.REMOTE_COMMAND, helpers.text, "", helpers.check_line)
    args = Attribute(const.V_ARGV, helpers.words, list[str](), helpers.check_words)
    jobEnvironment = Attribute(const.V_ENV, helpers.variables, dict[str, str](), helpers.check_variables)
    jobName = Attribute(const.JOB_NAME, helpers.text, "", helpers.check_line)
    jobSubmissionState = Attribute(const.JS_STATE, helpers.state, const.SUBMISSION_STATE_ACTIVE)
    jobCategory = Attribute(const.JOB_CATEGORY, helpers.text, "", helpers.check_line)
    nativeSpecification = Attribute(const.NATIVE_SPECIFICATION, helpers.text, "", helpers.check_text)
    email = Attribute(const.V_EMAIL, helpers.words, list[str]())
    blockEmail = Attribute(const.BLOCK_EMAIL, helpers.flag, False)

    workingDirectory = Attribute(const.WD, helpers.text, "", helpers.check_folder)
    inputPath = Attribute(const.INPUT_PATH, helpers.text, "", helpers.check_stream)
    outputPath = Attribute(const.OUTPUT_PATH, helpers.text, "", helpers.check_stream)
    errorPath = Attribute(const.ERROR_PATH, helpers.text, "", helpers.check_stream)
    joinFiles = Attribute(const.JOIN_FILES, helpers.flag, False)
    transferFiles = Attribute(const.TRANSFER_FILES, helpers.streams, "")

    startTime = Attribute(const.START_TIME, helpers.text, "", helpers.check_time)
    deadlineTime = Attribute(const.DEADLINE_TIME, helpers.timestamp, "")
    hardWallclockTimeLimit = Attribute(const.WCT_HLIMIT, helpers.limit, 0)
    softWallclockTimeLimit = Attribute(const.WCT_SLIMIT, helpers.limit, 0)
    hardRunDurationLimit = Attribute(const.DURATION_HLIMIT, helpers.limit, 0)
    softRunDurationLimit = Attribute(const.DURATION_SLIMIT, helpers.limit, 0)

    _is_deleted = False

    @property
    def attributeNames(self) -> list[str]:
        """The C binding's names of those that take a single value."""
        return [each.name.decode() for each in ATTRIBUTES if each.is_scalar]

    def delete(self) -> None:
        """It can't be submitted afterwards. Its jobs go on."""
        self._is_deleted = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.delete()


ATTRIBUTES = [each for each in vars(Template).values() if isinstance(each, Attribute)]
