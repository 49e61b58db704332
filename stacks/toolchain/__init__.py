"""Installs the programs that tunestack runs, and loads CDKTF's bindings."""
