apiVersion: v2
name: manifests
description: Emits the manifests that it is given
# Never raise this: Helm would upgrade every release, and so start finished runs again.
version: 1.0.0
