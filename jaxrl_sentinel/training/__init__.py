"""Everything around the pure step: devices, the loop, the run folder."""
