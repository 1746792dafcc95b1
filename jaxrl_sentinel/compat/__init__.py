"""Other trainers' interfaces, over this one."""
