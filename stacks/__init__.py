"""The workspace's configuration, and the CDKTF stacks made from it."""
