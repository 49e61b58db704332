"""What a device did in one step."""

WAITS = "cudaStreamSynchronize", "cudaEventSynchronize", "cudaMemcpy"


def summary(profile, gpu):
    """The seconds and calls of each kernel, longest first, and how often the host waited for the device."""
    events = profile.key_averages()
    own_time = "self_device_time_total" if gpu else "self_cpu_time_total"
    kernels = [(getattr(event, own_time) / 1e6, event.count, event.key) for event in events]
    return {
        "kernels": sorted((kernel for kernel in kernels if kernel[0]), reverse=True),
        "waits": sum(event.count for event in events if event.key in WAITS),
    }


def table(kernels, most):
    total = sum(seconds for seconds, _, _ in kernels)
    rows = (
        f"| `{name.removeprefix('void ')[:70]}` | {calls} | {1000 * seconds:.1f} | {seconds / total:.1%} |"
        for seconds, calls, name in kernels[:most]
    )
    return "\n".join(["| Kernel | Calls | ms | Share |", "|---|--:|--:|--:|", *rows])
