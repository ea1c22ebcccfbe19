import sys

from layerstack.cli import main

sys.exit(main())
