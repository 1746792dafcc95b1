"""The pytest plugin. pytest loads `plugin` in every project that has this package, so that imports no JAX."""
