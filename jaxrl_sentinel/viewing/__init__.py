"""Seeing a run: its report as one HTML file, and its policy in motion."""
