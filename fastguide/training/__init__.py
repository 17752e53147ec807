"""Learning a schedule: one loop (`loop`), and one module for each objective."""
