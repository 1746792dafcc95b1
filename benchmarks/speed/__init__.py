"""The parts of `versus_brax.py`."""
