import sys

from dirac_wms.cli.main import main

sys.exit(main())
