"""Runs plans without the GIL. It trusts its callers: `graph` checks every index before a plan is built."""
