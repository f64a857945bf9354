"""Process groups, sharded layers, context parallelism and ZeRO."""
