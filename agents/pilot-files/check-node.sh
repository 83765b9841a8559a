#!/bin/sh
# Refuses a node whose scratch disk is nearly full, and advertises its system and its CVMFS repositories.

free_mb=$(df -Pm . | awk 'NR == 2 { print $4 }')
if [ "$free_mb" -lt 100 ]; then
    echo "only $free_mb MB are free in $PWD"
    exit 1
fi

# Jobs can ask for it as Requirements = other.OpSysName == "almalinux", and find it in $OpSysName.
add_config_line OpSysName "$(. /etc/os-release && echo "$ID")"
add_condor_vars_line OpSysName S unknown + Y Y +

add_config_line CVMFS_REPOSITORIES "$(ls /cvmfs 2>/dev/null | paste -sd, -)"
add_condor_vars_line CVMFS_REPOSITORIES S - + N Y -
