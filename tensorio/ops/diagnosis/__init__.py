"""Naming the cause of damage. A cause needs evidence: a signature, a stated size, or a trial that opens the file."""
