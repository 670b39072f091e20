import sys

from p2ptui.cli.main import main

sys.exit(main())
