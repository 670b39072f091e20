"""Pure functions of a snapshot: verdicts, findings and GPU picking."""
