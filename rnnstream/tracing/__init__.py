"""Turns a tensor program into a frame graph.

A traced tensor is an array of addresses, each naming one element of one value. So every layout operator is
ordinary NumPy indexing at load time, and costs nothing unless an operation finds its operand unevenly spaced.
"""
