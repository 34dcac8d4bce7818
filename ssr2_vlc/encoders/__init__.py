"""A loader for each family of pretrained models."""
