"""Where a run's large files go: a folder, which may be on NFS, or the bucket through its own client."""
