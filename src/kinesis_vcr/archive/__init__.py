"""The archive, as docs/format.md defines it. No other package knows its layout."""
