"""The `rnnstream` command."""
