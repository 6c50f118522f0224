"""Time tensorio beside its peers and print Markdown tables: python -m benchmarks [TOPIC ...] [--only TEXT]

Each module in `topics/` has `cases(folder)`, which makes its inputs in that folder and yields `Case`s, or
`report(folder, only)`, which prints a table of its own.
"""

import argparse
import compileall
import importlib
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tensorio
from benchmarks import topics
from benchmarks.harness import duration, measure, print_row


def report(cases, only):
    print_row(["Case", "tensorio", "Peak memory", "Peers (their time / ours)", "Goal"], heading=True)
    for case in cases:
        if only in case.name:
            best, peak = measure(case)
            ours = best.pop("tensorio")
            rate = f" ({case.items / ours:,.0f} a second)" * bool(case.items)
            peers = "; ".join(f"{name} {duration(time)} (**{time / ours:.2f}x**)" for name, time in best.items())
            print_row([case.name, duration(ours) + rate, f"{peak / 1e6:.1f} MB", peers, case.target])


def run(topic, only):
    module = importlib.import_module(f"benchmarks.topics.{topic}")
    title, _, method = module.__doc__.strip().partition("\n\n")
    print(f"\n## {title.rstrip('.')}\n" + f"\n{method}\n" * bool(method))
    with tempfile.TemporaryDirectory() as folder:
        if hasattr(module, "report"):
            module.report(Path(folder), only)
        else:
            report(module.cases(Path(folder)), only)


def main():
    known = [module.name for module in pkgutil.iter_modules(topics.__path__)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", metavar="TOPIC", help=", ".join(known))
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    args = parser.parse_args()
    for package in (tensorio, tensorio.schemas):  # as an installer would; else each new process compiles the source
        compileall.compile_dir(Path(package.__file__).parent, quiet=1)
    if len(args.topics) == 1:
        run(args.topics[0], args.only)
        return
    # Each in a new process: the heap that one topic leaves behind would spare the next one its page faults.
    for topic in args.topics or known:
        subprocess.run([sys.executable, "-m", "benchmarks", topic, "--only", args.only], check=True)


main()
