"""The processes of a run. `single` is the whole story for one; `cluster` overrides it for several."""
