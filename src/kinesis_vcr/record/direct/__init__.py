"""The direct engine: one process reads the stream itself, and resumes from the archive."""
