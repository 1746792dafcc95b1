"""A job is an algorithm compiled for its environment and devices. `launch.create` makes one."""
