"""The jobs that users ask for, over any format."""

from tensorio import formats as formats  # which makes the built-in ones known to the registry
