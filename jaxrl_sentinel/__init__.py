"""A JAX reinforcement-learning trainer that tells you what broke."""

from jaxrl_sentinel.sentinel.probe import probe as probe
