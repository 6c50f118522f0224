"""Bytes in and out: mapping files, finding companions, and replacing files safely."""
