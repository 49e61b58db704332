"""Describes what a deploy would change, from Terraform's plans, as Markdown for a pull request."""
