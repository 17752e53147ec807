"""Pretrained models that both training and evaluation use."""

DEFAULT_CLIP = "ViT-B-32-quickgelu:openai"
DEFAULT_DINOV2 = "facebook/dinov2-small"
