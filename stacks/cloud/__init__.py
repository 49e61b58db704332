"""Holds our clients for Google Cloud and Kubernetes, and the programs that Terraform runs with them."""
