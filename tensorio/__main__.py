import sys

from tensorio.cli import main

sys.exit(main())
