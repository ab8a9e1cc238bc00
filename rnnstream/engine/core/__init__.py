"""What checks and runs a plan, in Cython that needs no Python. `engine.plan` and the C library both include it."""
