# A one-node Slurm behind its own imitation of Torque's qsub, qstat, qdel and pbsnodes.
# Settings: those of slurm.sh.
# shellcheck shell=bash
PORT=${PORT:-16827}
source "$RECIPES/slurm.sh"
PACKAGES+=(libslurm-perl libslurmdb-perl libswitch-perl)
# slurm-wlm-torque conflicts with Grid Engine's client, so it is unpacked here and not installed.
UNPACKED=/opt/dirac-wms/slurm-wlm-torque

is_unpacked() { [[ -x $UNPACKED/usr/bin/sbatch ]]; }

unpack() (
    mkdir -p $UNPACKED
    cd $UNPACKED
    apt-get -qq update || true
    apt-get -q download slurm-wlm-torque
    dpkg-deb -x slurm-wlm-torque_*.deb .
    rm slurm-wlm-torque_*.deb
    # qsub looks for it in its own folder.
    ln -sf /usr/bin/sbatch usr/bin/
)

eval "slurm_$(declare -f start)"

start() {
    slurm_start
    publish PATH="$UNPACKED/usr/bin:$PATH"
}
