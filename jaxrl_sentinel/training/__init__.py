"""The trainer. Start at `api`, then read `runs`, `job` and `loop`. It names no algorithm and no library."""
