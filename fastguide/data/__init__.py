"""Captioned images, lists of prompts, and the cache of their encodings."""

DEFAULT_ENCODING = "utf-8"
