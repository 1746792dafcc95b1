"""EnvPool, whose environments run on the host, in native threads."""
