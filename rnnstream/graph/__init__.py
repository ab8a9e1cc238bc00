"""The frame graph, which layers and imported files both become, and its compilation to a plan."""
