"""A cluster of two real nodes inside the sandbox: the tests' control plane, a scheduler, DNS and kubelets."""

import contextlib
import ipaddress
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from stacks.toolchain.programs import KUBERNETES, Tool
from tests.e2e.sandbox import NAMESPACES, shell

KUBELET = Tool("kubelet", ("kubernetes-node=1.34.3", "coredns"))
NETWORK, SERVICES = ipaddress.ip_network("10.88.0.0/16"), ipaddress.ip_network("10.96.0.0/16")
GATEWAY = str(NETWORK[1])  # the control plane and DNS
NODES = (1, 2)


def node_address(number):
    return NETWORK[256 * number + 1]


@dataclass
class Nodes:
    folder: Path
    processes: dict = field(default_factory=dict)

    def start(self, name):
        number = int(name.removeprefix("node-"))
        for leftover in (["link", "delete", name], ["netns", "delete", name]):
            subprocess.run(["ip", *leftover], capture_output=True)
        shell("ip", "netns", "add", name)
        shell("ip", "link", "add", name, "type", "veth", "peer", "uplink", "netns", name)
        shell("ip", "link", "set", name, "master", "cluster", "up")
        own = ["nsenter", f"--net=/run/netns/{name}", "unshare", *NAMESPACES]
        self.processes[name] = _start(
            self.folder, name, *own, sys.executable, "-m", "tests.e2e.node", self.folder, str(number)
        )

    def lose(self, name):
        """Like a machine that loses power: nothing says goodbye, and its Node stays."""
        shell("ip", "link", "set", name, "down")
        process = self.processes.pop(name)
        process.kill()
        process.wait()


def _start(folder, name, *command):
    with (folder / f"{name}.log").open("a") as log:
        return subprocess.Popen(command, stdout=log, stderr=log)


@contextlib.contextmanager
def throwaway(folder):
    """Yields the cluster and its nodes. What it starts ends with the sandbox."""
    from tests.fixtures.cluster import CONTEXT, control_plane, eventually

    shell("ip", "link", "add", "cluster", "address", "02:00:00:00:00:01", "type", "bridge")
    shell("ip", "address", "add", f"{GATEWAY}/{NETWORK.prefixlen}", "dev", "cluster")
    # The API server has its own Service's address, and calls webhooks at their pods: no kube-proxy is needed.
    shell("ip", "address", "add", f"{SERVICES[1]}/32", "dev", "cluster")
    shell("ip", "link", "set", "cluster", "up")
    with control_plane(folder, address=GATEWAY) as cluster:
        access = f"--kubeconfig={cluster.kubeconfig}"
        _start(folder, "scheduler", KUBERNETES.program("kube-scheduler"), access, "--leader-elect=false")
        zone = f"kubernetes cluster.local {{\nkubeconfig {cluster.kubeconfig} {CONTEXT}\n}}"
        (folder / "Corefile").write_text(f"cluster.local {{\nbind {GATEWAY}\n{zone}\n}}\n")
        _start(folder, "dns", KUBELET.program("coredns"), "-conf", folder / "Corefile")
        nodes = Nodes(folder)
        for number in NODES:
            nodes.start(f"node-{number}")

        def registered():
            for name, process in nodes.processes.items():
                assert process.poll() is None, (folder / f"{name}.log").read_text()[-3000:]
            return len(cluster.get("nodes")) == len(NODES)

        eventually(registered, 900)
        cluster.kubectl("wait", "nodes", "--all", "--for=condition=Ready", "--timeout=120s")
        yield cluster, nodes
