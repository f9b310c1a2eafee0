"""Runs a property test on fresh seeds: `python -m tests.properties calls --minutes 15`."""

import argparse
import collections
import importlib
import itertools
import secrets
import sys
import time
import traceback

import jax

import conftest  # noqa: F401  It sets JAX up as for the tests.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("subject", choices=["calls", "formulas"])
parser.add_argument("--minutes", type=float, default=15)
parser.add_argument("--seed", type=int, default=secrets.randbelow(10**9), help="the first one")
options = parser.parse_args()

check = importlib.import_module(f"tests.properties.{options.subject}").check
deadline = time.monotonic() + 60 * options.minutes
counts = collections.Counter()
for seed in itertools.count(options.seed):
    try:
        counts["passed" if check(seed) else "declined"] += 1
    except Exception:
        counts["failed"] += 1
        print(f"Seed {seed} failed.\n{traceback.format_exc(limit=-4)}", flush=True)
    if seed % 100 == 0:
        jax.clear_caches()  # A process can map only so many compiled programs.
    if time.monotonic() > deadline:
        break
print(f"Seeds {options.seed} to {seed}: {dict(counts)}")
sys.exit(counts["failed"] > 0)
