"""Errors, AWS configuration, retry, concurrency, logging and formatting."""
