"""The guided step: its public calls, their checks, the rules, and the table of back ends."""
