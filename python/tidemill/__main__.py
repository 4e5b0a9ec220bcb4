import sys

from tidemill._cli.main import main

sys.exit(main())
