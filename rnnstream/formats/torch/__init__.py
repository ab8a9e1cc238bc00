"""PyTorch modules and state dicts. Only following a module's own forward imports torch."""
