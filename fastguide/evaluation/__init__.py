"""Metrics, comparisons of schedules, and their tables and plots."""
