"""A JAX reinforcement-learning trainer that tells you what broke."""
