"""The `dirac-wms` command. A command imports only what it needs, so that the common ones start fast."""
