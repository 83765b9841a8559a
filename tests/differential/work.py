"""The payload of every campaign, and run once over all the events, the answer. It knows nothing of dirac-wms.

work.py PLAN.json range FIRST COUNT | list EVENT... | files
"""

import csv
import gzip
import io
import json
import os
import struct
import sys


def record(event):
    return [str(event), f"{event * 7919 % 1000 / 8}", ["mu", 'a "b", c', "é"][event % 3]]


def table(events, delimiter):
    text = io.StringIO(newline="")
    csv.writer(text, delimiter=delimiter).writerows([["event", "pt", "kind"], *map(record, events)])
    return text.getvalue().encode()


# As careless as real programs: most leave out the last line end.
WRITERS = {
    "txt": lambda events: "\n".join(map(str, events)).encode(),
    "csv": lambda events: table(events, ",").rstrip(),
    "tsv": lambda events: table(events, "\t"),
    "csv.gz": lambda events: gzip.compress(table(events, ",")),
    "json": lambda events: json.dumps(list(map(record, events)), indent=1).encode(),
    "jsonl": lambda events: "\n".join(json.dumps(record(event)) for event in events).encode(),
    "lhe": lambda events: (
        f"<LesHouchesEvents>{''.join(map('<event>{}</event>'.format, events))}</LesHouchesEvents>".encode()
    ),
    "bin": lambda events: struct.pack(f"<{len(events)}q", *events),
}


def events_of(how, words):
    if how == "range":
        return list(range(int(words[0]), int(words[0]) + int(words[1])))
    if how == "files":
        with open(os.environ["DIRAC_WMS_INPUT_LIST"]) as listing:
            words = []
            for path in listing.read().splitlines():
                with open(path) as file:
                    words += file.read().split()
    return list(map(int, words))


def main(plan_file, how, *words):
    with open(plan_file) as file:
        plan = json.load(file)
    events = events_of(how, words)
    if not set(events).isdisjoint(plan["fatal"]):
        sys.exit("this event can't be processed")
    if os.environ.get("STOP_ONCE") and not os.path.exists("state"):
        print(10, end="")
        os.mkdir("state")
        sys.exit(85)
    print("00" if os.environ.get("STOP_ONCE") else 1000, end="")
    sys.stderr.write("." * plan["log_bytes"])
    if selected := [event for event in events if event not in plan["rejected"]]:
        selected = [event + plan.get("bug", 0) for event in selected]
        for name, kind in plan["outputs"].items():
            os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
            with open(name, "wb") as file:
                file.write(WRITERS[kind](selected))


if __name__ == "__main__":
    main(*sys.argv[1:])
