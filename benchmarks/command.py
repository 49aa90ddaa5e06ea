"""The `hs-assets` command of this interpreter, which need not be on PATH."""

import sys

COMMAND = [sys.executable, "-c", "from hs_assets.cli.main import main; main()"]
