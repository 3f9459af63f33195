"""Record sources: an archive, a live stream, a Kafka topic or files."""
