"""Send the records of a `RecordSource` to a Kinesis stream.

`plan` reads statistics, validates and estimates, and writes nothing. `coordinator` runs a plan on one or more
workers and saves the `state`. In each `worker`, records pass through `shard_cursor`, `read_scheduler`, `entries` and
`send_queue`, and `ack_tracker` derives the progress to save.
"""
