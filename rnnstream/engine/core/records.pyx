"""The numbers in a plan that name things, for the Python that writes one."""
