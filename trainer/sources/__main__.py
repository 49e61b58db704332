"""Prints an input's fingerprint, as `python -m trainer.sources KEY LOCATION`, for the launcher."""

import sys

from trainer.errors import BadInput
from trainer.sources.remote_inputs import fingerprint_of

try:
    print(fingerprint_of(*sys.argv[1:]))
except BadInput as error:
    sys.exit(error.problems[0].message)
