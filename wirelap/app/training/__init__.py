"""The commands of the training pipeline, and its loop."""
