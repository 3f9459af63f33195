"""Schema headers and payload decoders."""
