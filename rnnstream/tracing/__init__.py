"""One set of array operations, with NumPy's names, that records a graph.

A traced tensor is an array of addresses, each naming one element of a frame, so layout operations cost nothing. Beside
them it carries facts about time and the batch. Each operation has a rule for those facts, or refuses.
"""
