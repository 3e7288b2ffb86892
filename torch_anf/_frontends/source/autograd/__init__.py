"""Where a program meets PyTorch's autograd: histories, leaves, Functions and hooks."""
