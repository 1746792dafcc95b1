"""Replays a jaxpr, compiled or one operation at a time, with the source line of each operation."""
