"""Recording: one `ShardRecorder` per shard, driven by the KCL engine or the direct engine."""
