"""A run's settings, from defaults, presets, a config file and the user's arguments, in that order."""
