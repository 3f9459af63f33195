"""Batch passes over records: hot shards, hot keys and schemas."""
