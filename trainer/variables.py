"""Names the environment variables through which a manifest tells the pod what to do, and where things are."""

import json
import os
from pathlib import Path

RUN = "TUNESTACK_RUN"  # NAME/HASH
RECIPE = "TUNESTACK_RECIPE"  # the Recipe, as JSON
OUTPUT = "TUNESTACK_OUTPUT"  # the run folder, as a path
OUTPUT_URL = "TUNESTACK_OUTPUT_URL"  # the same as gs://, if it is a mounted bucket
COPY_URL = "TUNESTACK_COPY_URL"  # gs://: where a run on NFS copies its result
HUB_CACHE_URL = "TUNESTACK_HUB_CACHE_URL"  # gs://: where the hub's large files are kept
NOTICE = "TUNESTACK_NOTICE"  # seconds from SIGTERM to the node's end, if fewer than the pod asks for
START = "TUNESTACK_START"  # from the launcher: the N of its logs/start-N.json
HALVINGS = "TUNESTACK_HALVINGS"  # from the launcher: how often this pod's ranks have run out of memory
RECOMPUTE = "TUNESTACK_RECOMPUTE"  # from the launcher: set once they have done so with a single row
ANSWER_HALVINGS = "TUNESTACK_ANSWER_HALVINGS"  # from the launcher: how often they have done so while scoring
PATHS = "TUNESTACK_PATHS"  # JSON: each location, as the user wrote it -> its path in the pod
PARENT = "TUNESTACK_PARENT"  # JSON: the runs that `model: run://NAME` stands for, and their ranking
ACCEPT_WORSE = "TUNESTACK_ACCEPT_WORSE"  # set if a child may build on a result that is worse than its start
SWEPT = "TUNESTACK_SWEPT"  # set if the run is one of a sweep, which its held-out rows will rank
DIGESTS = "TUNESTACK_DIGESTS"  # JSON: each local input -> the digest that the run's id was made from
SCRATCH = "TUNESTACK_SCRATCH"  # local disk, shared by the ranks of one node and lost with the pod
SECRETS = "TUNESTACK_SECRETS"  # a folder with a file for each secret
NOTIFY = "TUNESTACK_NOTIFY"  # the name of the secret that holds the webhook's URL
NOTIFY_VERSION = "TUNESTACK_NOTIFY_VERSION"  # for the supervisor on GKE: that secret in Secret Manager
ENVIRONMENT = "TUNESTACK_ENVIRONMENT"  # its name, for the webhook
GPUS = "TUNESTACK_GPUS"  # how many GPUs the pod was given
CPUS = "TUNESTACK_CPUS"  # how many cores its ranks share
HARDWARE = "TUNESTACK_HARDWARE"  # the run's nodes in words, by which the forecast finds runs like another
USD_PER_HOUR = "TUNESTACK_USD_PER_HOUR"  # the price of all of the run's nodes, if it is known
NODE_NAME = "TUNESTACK_NODE_NAME"  # of the pod's node, if that is one of the run's
POD_IP = "TUNESTACK_POD_IP"
SUPERVISED = "TUNESTACK_SUPERVISED"  # an MPIJob's: the supervisor ends it, and its operator only retries
BY_HAND = "TUNESTACK_BY_HAND"  # a person started this, so earlier failures don't stand in the way
MODEL = "TUNESTACK_MODEL"  # for a script: the model's path, or its hub id
DATA = "TUNESTACK_DATA"  # for a script: the training data's paths, a line each
EVAL_DATA = "TUNESTACK_EVAL_DATA"


def mounted(location: str) -> Path | None:
    """Returns the pod's path for a location that the experiment names, if the manifest put it there."""
    path = json.loads(os.environ.get(PATHS, "{}")).get(location)
    return Path(path) if path else None
