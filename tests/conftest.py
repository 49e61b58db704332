import os
import signal

import pytest

pytest_plugins = [
    "tests.fixtures.cluster",
    "tests.fixtures.durations",
    "tests.fixtures.google",
    "tests.fixtures.hub",
    "tests.fixtures.models",
    "tests.fixtures.run_folders",
    "tests.fixtures.webhook",
    "tests.fixtures.workspace",
]

# Google's clients look for a metadata server, and Terraform and cdktf phone home.
os.environ.update(
    CHECKPOINT_DISABLE="1",
    DISABLE_VERSION_CHECK="true",
    GCE_METADATA_HOST="127.0.0.1:9",
    GCE_METADATA_IP="127.0.0.1:9",
    GLOO_SOCKET_IFNAME="lo",
    GOGC="300",  # Terraform spends much of its time collecting garbage
    GOOGLE_OAUTH_ACCESS_TOKEN="dummy",
    HF_HUB_DISABLE_TELEMETRY="1",
    NO_GCE_CHECK="true",
    OMP_WAIT_POLICY="passive",  # the workers share the cores, and spinning threads would take them
)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs start with it ignored.


@pytest.fixture(scope="session", autouse=True)
def without_the_machines_own_tools(tmp_path_factory):
    """A user needs none of these, so those that this machine happens to have must not make a test pass."""
    folder = tmp_path_factory.mktemp("absent")
    for name in (
        "cdktf",
        "gcloud",
        "helm",
        "kubectl",
        "mpirun",
        "node",
        "npm",
        "ssh",
        "ssh-keygen",
        "terraform",
    ):
        (folder / name).write_text(f"#!/bin/sh\necho '{name}: not found' >&2\nexit 127\n")
        (folder / name).chmod(0o755)
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if os.environ.get("CI") and report.skipped and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"A skipped test fails in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    if os.environ.get("CI") and report.skipped:
        report.outcome = "failed"
    return report
