import sys

from eggjit.cli import main

sys.exit(main())
