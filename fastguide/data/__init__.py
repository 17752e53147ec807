"""Captioned images, lists of prompts, and the cache of their encodings."""

DEFAULT_ENCODING = "utf-8"


class NoImages(ValueError):
    """The data is in no layout that gives images, as when it holds only prompts."""
