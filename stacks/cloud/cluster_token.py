"""Prints the caller's Google token, as a credential plugin of Terraform's Kubernetes and Helm providers.

A data source would leave the token in the state, where a reviewer could read it, and it would expire in a
long deploy.
"""

import json
import sys

from trainer.errors import BadInput

API_VERSION = "client.authentication.k8s.io/v1beta1"

if __name__ == "__main__":
    from stacks.cloud.google_api import access_token  # slow to import, and synthesis wants only the version

    try:
        status = {"token": access_token()}
    except BadInput as error:
        sys.exit(str(error))
    print(json.dumps({"apiVersion": API_VERSION, "kind": "ExecCredential", "status": status}))
