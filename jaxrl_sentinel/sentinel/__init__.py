"""Tools that find numerical faults in any JAX program. They know nothing of RL."""
