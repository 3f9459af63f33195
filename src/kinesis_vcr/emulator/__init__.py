"""Kinesis, S3 and DynamoDB on loopback, for the demo and the tests."""
