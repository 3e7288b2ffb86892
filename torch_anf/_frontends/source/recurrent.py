"""nn.LSTM, nn.GRU and nn.RNN as loops. `@intrinsic(torch.lstm)` replaces a torch function."""
