"""Captioned images, lists of prompts, and the cache of their encodings."""
