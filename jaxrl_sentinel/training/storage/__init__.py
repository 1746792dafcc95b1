"""The run folder: checkpoints, the summary, and reading a policy back."""
