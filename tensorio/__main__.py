import sys

from tensorio.cli import program

sys.exit(program())
