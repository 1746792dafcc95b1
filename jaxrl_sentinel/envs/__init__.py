"""The environment protocol, and an adapter for each library."""
