"""The worker-node program. It ships as one zipapp with `wire`: standard library only, Python 3.9 or newer."""
