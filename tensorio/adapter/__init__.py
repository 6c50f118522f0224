"""What every format shares: the `Format` contract, reading, placing, shards, roles and the registry."""
