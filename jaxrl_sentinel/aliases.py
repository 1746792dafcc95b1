"""Names for the kinds of value that Python's types cannot describe more closely."""

from typing import Any, TypeAlias

PyTree: TypeAlias = Any
"""Nested containers of arrays, as `jax.tree` sees them."""

UserObject: TypeAlias = Any
"""Something of the user's, such as an environment or its factory, or else a name like `file.py:Name`."""
