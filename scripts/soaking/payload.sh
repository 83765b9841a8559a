#!/bin/sh
# One job of the soak. Its journal is its own record of what ran, which passes through nothing of dirac-wms.
set -eu
evidence=$1
me="$DIRAC_WMS_JOB_ID $DIRAC_WMS_ATTEMPT"
index=${DIRAC_WMS_INDEX:--1}
echo "began $me $index" >>"$evidence/journal"

# The campaign slows down when it gets ahead of the faults, and one subjob outlasts them all.
read -r allowed last <"$evidence/pace"
if [ "$index" -ge "$allowed" ] || [ $((index % 200)) -eq 7 ]; then sleep 1; else sleep 0.02; fi
while [ "$index" -eq "$last" ] && [ ! -e "$evidence/calm" ]; do sleep 0.2; done
while [ -e "$evidence/linger.$DIRAC_WMS_JOB_ID.$DIRAC_WMS_ATTEMPT" ]; do sleep 0.2; done

event=${DIRAC_WMS_FIRST_EVENT:-0}
end=$((event + ${DIRAC_WMS_EVENTS:-1}))
while [ "$event" -lt "$end" ]; do
    echo "$event $me"
    event=$((event + 1))
done >events.txt
# Too large to ride in the report, so it is uploaded.
if [ $((index % 100)) -eq 3 ]; then head -c 30000 /dev/urandom | base64; fi
echo "ended $me $index" >>"$evidence/journal"
