"""Printing and querying the records of a source."""
