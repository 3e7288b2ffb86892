"""TorchScript, which is written out as Python for the source front end."""
