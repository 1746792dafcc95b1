"""The pytest plugin. pytest loads `plugin` wherever this package is installed, so it must not import JAX."""
