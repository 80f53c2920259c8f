"""Commands, plots and the training loop."""
