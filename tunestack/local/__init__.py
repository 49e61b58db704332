"""Running a workload's pods on this machine."""
