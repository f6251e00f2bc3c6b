"""Fusing the pointwise operators of the decoder layers with `torch.compile`."""
