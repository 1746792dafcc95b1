"""Brax. Its adapter also serves MuJoCo Playground, whose environments follow the same protocol."""
