"""Layers and combinators. Each is a `Model` that lowers to the frame graph and knows its own gradient."""
