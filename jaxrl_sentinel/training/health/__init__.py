"""Warns about a run whose numbers are all finite, but which is unlikely to learn.

monitor    follows a run, checks its simulator's gradient, and gives each warning once
symptoms   what the signs of a few updates mean, and what to try
"""
