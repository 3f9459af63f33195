"""Kinesis API calls, partition key hashing and KPL aggregates."""
