"""A model as typed nodes, and the passes from there to a plan."""
