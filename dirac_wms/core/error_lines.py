"""Says which lines of standard error tell of the same fault, and makes them fit to keep."""

import hashlib
import re
from dataclasses import dataclass

from dirac_wms.core.secrets_in_files import HIDDEN, SECRET_TEXT

ID_CHARACTERS = 16
# Stands for the id of a failure that has no line.
NO_LINE = "none"
_KEPT_CHARACTERS = 300
# Less than is kept, since two lines that were cut at one length don't end at the same word.
_COMPARED_CHARACTERS = 200

_NAMED_SECRET = re.compile(
    r"((?:\bBearer |\bBasic |(?:token|authz|password|secret|signature)=)['\"]?)[^\s&'\"]{8,}", re.IGNORECASE
)
_MONTHS = "Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec"
_CALENDAR = re.compile(
    rf"\b(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? +(?=\d|{_MONTHS})|(?:{_MONTHS})[a-z]*(?=[ /-]+\d))"
    r"|(?<=:\d\d) (?:[AP]M\b ?)?(?:(?:UTC|GMT|[A-Z]{1,2}[SDE]T)\b)?| \(core dumped\)"
)
_PROGRAMS = "py|sh|bash|csh|C|c|cc|cpp|cxx|h|hh|hpp|rs|java|js|pl|R|f|f90|go|jl|so"
_DATA = re.compile(
    "root|txt|dat|csv|tsv|jsonl?|xml|ya?ml|h5|hdf5?|np[yz]|pkl|parquet|lhe|hepmc3?|yoda|fits|raw|bin|db|sqlite"
    "|log|out|in|cfg|conf|gz|bz2|xz|zst|zip|tar|tgz|png|jpg|pdf|tmp|fast[aq]|bam|vcf|nc"
)
_WORD_END = r"""\s'"`‘’“”()\[\]{}<>,;=:"""  # noqa: RUF001
# A number that names a kind of error or a place in a program, a URL, or any other word.
_WORDS = re.compile(
    rf"(?P<code>\b(?i:errno|signal|status|code|http(?: error)?|returned error)[ :=]+\d{{1,3}}\b(?!\.\d))"
    rf"|(?P<word>(?:\w+://[^/\s]*)?[^{_WORD_END}]+)(?P<line>:(?: line)? ?\d+\b(?![.-]\d))?"
)
_PROGRAM = re.compile(rf".+\.(?:{_PROGRAMS})(?:\.\d+)*")
_RANDOM = re.compile(
    r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|\b0x[0-9a-f]+|\btmp\.?\w{6,}"
    r"|(?<![^\W_])(?:(?=[a-f]*\d)[0-9a-f]{6,}|[a-f]{8,}|(?=[a-z]*\d+[a-z]+\d)[a-z0-9]{8,})(?![^\W_])",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+]?\d+(?:[.,]\d+)*(?:[eE][-+]?\d+)?")
# Numbers in a row, such as a list or a time, and their units.
_QUANTITIES = re.compile(r"#(?:[\s,:#-]*#| ?(?:[kKMGTP]?i?B|bytes?|[mun]?s|Z)\b)*")


@dataclass(frozen=True, slots=True)
class ErrorLine:
    """The line of a Failed job's standard error that tells why."""

    id: str  # the same for every line that tells of this fault
    text: str  # empty once the owner has deleted the log

    @classmethod
    def of(cls, line: str) -> "ErrorLine":
        line = _NAMED_SECRET.sub(rf"\1{HIDDEN}", SECRET_TEXT.sub(HIDDEN, " ".join(line.split())))
        line = line.replace("\0", "\ufffd").encode(errors="replace").decode()
        sha256 = hashlib.sha256(pattern(line).encode()).hexdigest()
        shown = line if len(line) <= _KEPT_CHARACTERS else f"{line[: _KEPT_CHARACTERS - 3]}..."
        return cls(sha256[:ID_CHARACTERS], shown)


def pattern(line: str) -> str:
    """The line without what differs from one subjob to the next: numbers, times, folders and data files."""
    plain = _WORDS.sub(_general, _CALENDAR.sub(" ", line))
    return "".join(_QUANTITIES.sub("#", plain).split())[:_COMPARED_CHARACTERS].rstrip("#,.-+")


def _general(found: re.Match[str]) -> str:
    if found["code"]:
        return found["code"]
    word, line = found["word"].rstrip("."), found["line"] or ""
    folder, slash, name = word.rpartition("/")
    if _PROGRAM.fullmatch(name):
        return _without_numbers(name) + line
    stem, _, extension = name.rpartition(".")
    is_command = folder == "." or folder.endswith("bin")
    if stem and _DATA.fullmatch(extension):
        word = f"*.{extension}"
    elif slash and is_command and not stem:
        word = name
    elif slash and (stem or word.startswith(("/", "..")) or "://" in word):  # and not a key, as `muon/pt` is
        word = "*"
    return _without_numbers(word + line)


def _without_numbers(text: str) -> str:
    return _NUMBER.sub("#", _RANDOM.sub("#", text))
