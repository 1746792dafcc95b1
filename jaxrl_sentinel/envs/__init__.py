"""The protocols for environments on the device and on the host, and the batching of both."""
