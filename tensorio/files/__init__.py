"""Byte ranges in, from wherever a model lies, and safe replacement out."""
