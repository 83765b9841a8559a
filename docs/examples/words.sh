#!/bin/sh
# words.sh FOLDER N: counts the words of each text in FOLDER, and prints its N commonest.
set -eu
mkdir counts
for text in "$1"/*.txt; do
    name=${text##*/}
    tr -cs '[:alpha:]' '\n' <"$text" | tr '[:upper:]' '[:lower:]' | sort | uniq -c | sort -k1,1nr -k2 >"counts/$name"
    echo "$name:"
    head -n "$2" "counts/$name"
done
