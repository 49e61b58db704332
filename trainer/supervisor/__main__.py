"""Runs one pass of the supervisor, as its CronJob's command."""

import sys
import time

from trainer.supervisor.api import KubernetesClient
from trainer.supervisor.control import supervise

supervise(KubernetesClient.in_pod(), sys.argv[1], sys.argv[2:], time.time())
