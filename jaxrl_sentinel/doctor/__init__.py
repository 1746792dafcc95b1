"""A self-test of the machine: its packages, its arithmetic, its devices and its simulators."""
