"""What can be set, the file that holds it, and what follows from it. `resolving` fills the settings in."""
