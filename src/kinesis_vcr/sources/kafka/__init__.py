"""Read the schema headers of a Kafka topic. The modules import confluent-kafka only when it is first used."""
