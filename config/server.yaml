# Settings for `dirac-wms serve --config FILE`. docs/server.md describes each, and none is required.

# MySQL or MariaDB. Here, unlike with --db, the password stays off the command line.
# database_url: mysql+pymysql://wms:PASSWORD@db.example.org/jobs

# The address that goes into login strings, if it isn't the one that the server listens on.
# public_url: https://wms.example.org

# A certificate from a CA, instead of the one that the server makes.
# tls_certificate: /etc/dirac-wms/fullchain.pem
# tls_key: /etc/dirac-wms/key.pem

# A pilot that is silent for this long loses its jobs.
lease_seconds: 300

# The wait before a job's first retry. It doubles each time.
retry_backoff_seconds: 2

# For one job's input sandbox, and for its output sandbox.
max_sandbox_mb: 1024
