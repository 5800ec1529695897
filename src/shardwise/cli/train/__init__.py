"""`shardwise train`."""
