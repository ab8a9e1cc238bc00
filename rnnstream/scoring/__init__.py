"""Runs a model on the rows of a table, which hold a sequence for each id."""
