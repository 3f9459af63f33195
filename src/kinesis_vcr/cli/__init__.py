"""A file per command: parse, call, render."""
