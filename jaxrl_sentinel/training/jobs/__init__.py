"""A job is an algorithm compiled for its environment and devices. `training.launch` makes one."""
