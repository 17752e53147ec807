"""The hand-set schedules of the paper's tables, in the notation of `--schedule`."""

SWEEPS = {
    "table1": ["constant:7.5", "constant:0", "interval:12.5,0.1,0.9", "clamp-linear:15,4"],
    "table2": ["constant:7.5", "constant:0", "interval:15,0.1,0.9", "clamp-linear:14,4"],
    "table7": [f"interval:{w:g},{a},{b}" for w in (7.5, 10, 12.5, 15) for a in (0.1, 0.2) for b in (0.9, 0.8)],
    "table8": [f"clamp-linear:{w:g},{floor}" for w in (7.5, 10, 12.5, 15) for floor in (1, 2, 4)],
    "constant": [f"constant:{w:g}" for w in (0, 0.5, 1, 2, 4, 6.5, 10)],
    "none": [],
}
