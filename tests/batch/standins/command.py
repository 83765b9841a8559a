"""Runs one stand-in command: command.py FOLDER SYSTEM COMMAND [ARGUMENT...]."""

import importlib
import json
import sys

from queue_server import Refusal, Server, complain


def main(folder, system, command, *arguments):
    with open(f"{folder}/calls", "a") as calls:
        calls.write(json.dumps([command, *arguments]) + "\n")
    try:
        return getattr(importlib.import_module(f"{system}_commands"), command)(Server(folder), arguments)
    except Refusal as refusal:
        complain(refusal)
        return refusal.status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
