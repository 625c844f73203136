"""Checks seeds from the given one on, prints each report, and fails if there was any."""

import argparse
import itertools
import sys
import time

from fuzz_python.judge import check

parser = argparse.ArgumentParser(prog="fuzz_python", description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--seconds", type=float, default=60)
options = parser.parse_args()

reports, end = 0, time.monotonic() + options.seconds
for seed in itertools.count(options.seed):
    if report := check(seed):
        reports += 1
        print(report, end="\n\n", flush=True)
    if time.monotonic() > end:
        break
print(f"seeds {options.seed} to {seed}: {reports} reports")
sys.exit(reports > 0)
