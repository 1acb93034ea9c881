"""What PyTorch trials, Lightning and Transformers share: optimizers, generators and loaders."""
