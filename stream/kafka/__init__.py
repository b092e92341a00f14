"""The cluster, and reading from and publishing to it."""
