"""What long jobs need of the machine: files, locks, processes and declared settings."""
