"""Libraries of environments: each with its loader, presets and rendering. See `base.Suite`."""
