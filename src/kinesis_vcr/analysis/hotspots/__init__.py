"""Find hot shards and hot keys. `analyze` runs these steps for each shard:

1. `shard_traffic` reads the keys, sizes and arrival times of its records.
2. `blocks` groups the records into blocks of whole seconds.
3. `shard_profile` sums the load per second, `key_counters` per key, and `split_optimizer` per hash key.
4. `classification` decides the verdict, and `recommendations` says what to do about it.

`reshard_simulation` predicts the load at other shard counts. `result` holds the outcome, and `html_report` renders it.
"""
