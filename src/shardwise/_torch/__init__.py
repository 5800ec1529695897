"""The only package that touches private PyTorch names, so that a new PyTorch release has one place to break."""
