"""Using the host program's threads and cycle collector, and leaving both as they were."""
