"""Takes one step for Terraform: as a provisioner, or as a data source whose query comes on standard input."""

import json
import os
import sys

from stacks.cloud.errors import CloudError
from stacks.config.environment import Environment
from stacks.config.target import Target
from stacks.lifecycle.order import DELETE_OTHERS, ORDER, decode
from stacks.lifecycle.steps import LifecycleSteps
from stacks.toolchain.programs import InstallFailed
from trainer.errors import BadInput


def main(step: str) -> None:
    order = decode(os.environ.get(ORDER) or json.load(sys.stdin)[ORDER])
    os.environ["KUBECONFIG"] = order["kubeconfig"]
    target = Target(order["name"], Environment.model_validate(order["environment"]))
    steps = LifecycleSteps(
        target, delete_others=target.on_gke and os.environ.get(DELETE_OTHERS) == target.name
    )
    if (answer := getattr(steps, step)(**order["arguments"])) is not None:
        print(json.dumps(answer))


try:
    main(sys.argv[1])
except (BadInput, CloudError, InstallFailed) as error:
    sys.exit(str(error))
