"""Libraries of environments: a folder each, with its loader, presets and rendering. See `base.Suite`."""
