"""Warns about a run whose numbers are all finite, but which is unlikely to learn.

monitor    follows a run, and gives each warning once
window     the signs of a few updates
symptoms   what those signs mean, and what to try
simulator  checks the gradient of an environment, for an algorithm that differentiates it
"""
