"""Time tensorio beside its peers and print Markdown tables: python -m benchmarks [TOPIC ...] [--only TEXT]

Each module in `topics/` has `cases(folder)`, which makes its inputs in that folder and yields `Case`s.
"""

import argparse
import importlib
import pkgutil
import tempfile
from pathlib import Path

from benchmarks import topics
from benchmarks.harness import measure


def duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def main():
    known = [module.name for module in pkgutil.iter_modules(topics.__path__)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", metavar="TOPIC", help=", ".join(known))
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    args = parser.parse_args()
    for topic in args.topics or known:
        module = importlib.import_module(f"benchmarks.topics.{topic}")
        print(f"\n### {module.__doc__.splitlines()[0].rstrip('.')}\n")
        print("| Case | tensorio | Peak memory | Peers (their time / ours) | Goal |\n|---|--:|--:|---|---|")
        with tempfile.TemporaryDirectory() as folder:
            for case in module.cases(Path(folder)):
                if args.only in case.name:
                    best, peak = measure(case)
                    ours = best.pop("tensorio")
                    peers = "; ".join(f"{name} {duration(t)} (**{t / ours:.2f}x**)" for name, t in best.items())
                    rate = f" ({case.items / ours:,.0f} a second)" * bool(case.items)
                    row = [case.name, duration(ours) + rate, f"{peak / 1e6:.1f} MB", peers, case.target]
                    print("|", " | ".join(row), "|", flush=True)


main()
