"""The parts of `versus_brax.py`, some of which `accelerator.py` shares."""
