"""Oracle's MySQL, in place of MariaDB."""

import os
from pathlib import Path

from tests.support.mariadb import MariaDB
from tests.support.needs import missing


class MySQL(MariaDB):
    def programs(self):
        server = Path(os.environ.get("MYSQL_PREFIX", "/opt/dirac-wms-test/mysql"), "bin/mysqld")
        if not server.exists():
            missing("Oracle's MySQL", "scripts/install-mysql")
        # The X protocol would listen on every address. No test survives the machine, so none needs a sync.
        quick = ["--sync-binlog=0", "--innodb-flush-method=nosync", "--innodb-flush-log-at-trx-commit=2"]
        quick += ["--innodb-file-per-table=OFF", "--performance-schema=OFF", "--innodb-doublewrite=OFF"]
        return [server, "--initialize-insecure", *quick], [server, "--mysqlx=OFF", *quick]
