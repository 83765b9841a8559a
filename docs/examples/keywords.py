#!/usr/bin/env python3
"""Finds the words that set each text apart from the others, by TF-IDF.

keywords.py count TEXT    writes its word counts to a JSON file of the same stem
keywords.py rank          reads such files from $DIRAC_WMS_INPUT_LIST, and writes keywords.txt
"""

import json
import math
import os
import re
import sys
from collections import Counter
from pathlib import Path


def count(text):
    words = Counter(re.findall(r"[a-z]{4,}", text.read_text().lower()))
    Path(f"{text.stem}.json").write_text(json.dumps(words))


def rank():
    inputs = map(Path, Path(os.environ["DIRAC_WMS_INPUT_LIST"]).read_text().splitlines())
    texts = {path.stem: json.loads(path.read_text()) for path in inputs}
    spread = Counter(word for words in texts.values() for word in words)
    with open("keywords.txt", "w") as result:
        for name, words in texts.items():
            scored = sorted((-n * math.log(len(texts) / spread[word]), word) for word, n in words.items())
            print(f"{name}:", *(word for _, word in scored[:3]), file=result)


if __name__ == "__main__":
    if sys.argv[1] == "count":
        count(Path(sys.argv[2]))
    else:
        rank()
