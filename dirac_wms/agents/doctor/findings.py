"""What the doctor has to say about a step."""

from typing import NamedTuple, TypedDict


class Passed(NamedTuple):
    message: str
    text: str = ""  # a script


class Fault(Exception):
    """`message` keeps the words of whatever refused, and `text` is the worker's log."""

    def __init__(self, message: str, advice: str, text: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.advice = advice
        self.text = text


class Finding(TypedDict):
    CE: str
    Step: str
    OK: bool
    Message: str
    Advice: str
    Text: str
