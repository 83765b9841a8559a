"""Helps schemathesis past the first checks, and keeps held calls from using up its time."""

import random

import schemathesis

from dirac_wms.api.operations import OPERATIONS
from scripts.fuzzers.examples import example


@schemathesis.hook
def before_call(context, case, kwargs):
    operation = OPERATIONS.operations.get(case.path.rpartition("/")[2])
    if not operation or not isinstance(case.body, dict):
        return
    # Random values seldom name a job or a file that exists, so most calls keep only one of them.
    if case.body and random.random() < 0.8:
        case.body = example(operation) | dict([random.choice(list(case.body.items()))])
    for name in {"timeoutSeconds", "waitSeconds"}.intersection(operation.argument_names):
        seconds = case.body.get(name, 1)
        if type(seconds) in (int, float) and seconds > 0:
            case.body[name] = 0.01
