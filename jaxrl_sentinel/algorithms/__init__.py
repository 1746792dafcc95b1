"""The `Algorithm` and `Policy` protocols, and a folder for each algorithm. No I/O happens here."""
