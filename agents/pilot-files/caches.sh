# Keeps programs' caches on the worker's disk and out of the shared home, unless the job has its own idea.
export XDG_CACHE_HOME="${XDG_CACHE_HOME:-$TMPDIR/cache}"
