"""A Barracuda loader that behaves as one in C would: python toy_loader.py BUG[,BUG...] FILE

It exits with 0 if it loads the file and 1 if it refuses it. Each named bug is one that real loaders have had.
"""

import faulthandler
import math
import struct
import sys

BUGS = {
    "trusts-counts": "allocates for a count before checking it",
    "no-offset-check": "reads a dataset wherever its offset points",
    "ignores-eof": "does not notice that the weights are cut short",
    "bytes-for-units": "takes a string's length as bytes, not UTF-16 units",
    "counts-down": "counts down to zero, which a negative count never reaches",
}


class Refused(Exception):
    pass


class Crashed(Exception):
    pass


class Hung(Exception):
    pass


class Reader:
    def __init__(self, data, bugs):
        self.data, self.bugs, self.position = data, bugs, 0

    def take(self, size):
        if not 0 <= size <= len(self.data) - self.position:
            raise Refused
        self.position += size
        return self.data[self.position - size : self.position]

    def number(self, code="i"):
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def many(self, item):
        count = self.number()
        if count > 1 << 28 and "trusts-counts" in self.bugs:
            raise Crashed
        if count < 0 and item == self.layer and "counts-down" in self.bugs:
            raise Hung
        if count < 0:
            raise Refused
        return [item() for _ in range(count)]

    def integers(self):
        return self.many(self.number)

    def string(self):
        units = self.number()
        if "bytes-for-units" in self.bugs or units < 0:
            return self.take(units)
        while units > 0:
            rest = self.data[self.position : self.position + 4]
            width = len(rest.decode("utf-8", "surrogateescape")[:1].encode("utf-8", "surrogateescape")) or 1
            self.take(width)
            units -= 2 if width == 4 else 1
        return self.take(units)

    def dataset(self):
        return self.string(), self.integers(), self.number("q"), self.number(), self.number()

    def layer(self):
        self.string(), self.take(8), [self.integers() for _ in range(5)], self.take(12), self.integers()
        self.many(self.string)
        return self.many(self.dataset)


def load(data, bugs):
    reader = Reader(data, bugs)
    magic = reader.number("q")
    if magic < 0 or not 16 <= (version := magic % 255) <= 20:
        raise Refused
    reader.many(lambda: (reader.string(), reader.integers()))
    reader.many(reader.string)
    reader.many(lambda: (reader.integers(), reader.string(), reader.string()))
    datasets = [dataset for layer in reader.many(reader.layer) for dataset in layer]
    unit = {0: 4, 1: 2}.get(reader.number() if version >= 20 else 0)
    if unit is None:
        raise Refused
    if version >= 19:
        reader.take(16 - reader.position % 16)
    total = sum(dataset[4] for dataset in datasets)
    for _, shape, offset, item_size, length in datasets:
        count = math.prod(max(size, 1) for size in shape)
        if length != -(-count * (2 if item_size == 2 else unit) // unit):
            raise Refused
        if not 0 <= offset <= total - length:
            raise Crashed if "no-offset-check" in bugs else Refused
    reader.take(min(total * unit, len(data) - reader.position) if "ignores-eof" in bugs else total * unit)
    if reader.position < len(data):
        reader.string(), reader.string(), reader.string()
        for _ in range(2 if version >= 18 else 1):
            reader.many(lambda: (reader.string(), reader.string()))
    if reader.position < len(data):
        raise Refused


if __name__ == "__main__":
    try:
        with open(sys.argv[2], "rb") as file:
            load(file.read(), sys.argv[1].split(","))
    except Refused:
        sys.exit(1)
    except Crashed:
        faulthandler._read_null()
    except Hung:
        import time

        time.sleep(600)
