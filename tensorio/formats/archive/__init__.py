"""ZIP archives, for the formats that are or hold one. Nothing here knows what the members are."""
