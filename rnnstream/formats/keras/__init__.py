"""Keras 2 and 3 files, without Keras. Reading them needs the `keras` extra."""
