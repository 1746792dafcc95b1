"""Each algorithm is a frozen config, an `init` and a pure `step`. No I/O happens here."""
