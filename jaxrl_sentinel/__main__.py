"""`python -m jaxrl_sentinel` is the same as `jaxrl-sentinel`."""

import sys

from jaxrl_sentinel.cli.main import main

sys.exit(main())
