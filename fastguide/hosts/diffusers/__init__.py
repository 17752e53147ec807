"""Guidance and plans in a diffusers pipeline. docs/extending.md follows one call through these files."""
