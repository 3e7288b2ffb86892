"""The front end for Python source, which FX graphs and TorchScript also go through."""
