import sys

from gradwatch._cli import main

sys.exit(main())
