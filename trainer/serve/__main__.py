"""Runs a replica's `check` container."""

import argparse
import sys

from trainer.serve.replica import Replica

parser = argparse.ArgumentParser(description=__doc__)
for option, kind in Replica.OPTIONS.items():
    parser.add_argument(f"--{option}", type=kind, required=True)
sys.exit(Replica(**vars(parser.parse_args())).run())
