"""Object keys and encodings, as docs/format.md defines them."""
