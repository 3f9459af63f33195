"""Count the records of an archive, a live stream or a Kafka topic by schema.

`count` reads a source into a `counter`. Then `registry_lookup` names the IDs, `unframed` separates those that are
only the first bytes of other binary data, `gate` decides --fail-if-seen, and `result` holds the outcome.
"""
