# Keeps threaded libraries within the job's cores, unless the job has its own idea.
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-$DIRAC_WMS_CORES}"
