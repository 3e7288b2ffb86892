"""The graphs that torch.compile hands to its backend."""
