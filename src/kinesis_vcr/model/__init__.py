"""Values that every package shares: batches, positions, timestamps, windows and coverage. No I/O."""
