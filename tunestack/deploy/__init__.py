"""Planning, deploying and removing an environment: Terraform, and what must be done around it."""
