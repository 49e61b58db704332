"""Builds the command that starts the ranks: torchrun on every node, or one mpirun for all."""

import os
import re
import sys
from pathlib import Path

from trainer import variables
from trainer.launch import peers, rank, ssh
from trainer.launch.options import RENDEZVOUS_SECONDS, LauncherOptions

INTEL_PREFIX = "/opt/intel-mpi"  # in our image; I_MPI_ROOT overrides it
POD_INTERFACE = "eth0"  # container runtimes give a pod's first interface this name


def node_rank() -> int:
    names = ("PET_NODE_RANK", "JAX_PROCESS_ID", "JOB_COMPLETION_INDEX")
    return int(next((os.environ[name] for name in names if name in os.environ), 0))


def hosts(options: LauncherOptions) -> list[str]:
    """Returns the workers in the operator's host file: `HOST slots=N` for Open MPI, `HOST:N` for Intel."""
    if not options.mpi:
        return []
    name = "I_MPI_HYDRA_HOST_FILE" if options.via == "intel" else "OMPI_MCA_orte_default_hostfile"
    return re.findall(r"^[^\s:]+", Path(os.environ[name]).read_text(), re.MULTILINE)


def command(options: LauncherOptions) -> tuple[list[str], dict[str, str]]:
    """Returns the command that starts the ranks, and its environment variables."""
    if options.via == "openmpi":
        return _open_mpi(options)
    if options.via == "intel":
        return _intel_mpi(options)
    if options.via == "direct" or options.nodes * options.processes == 1:
        return rank.command(), dict(os.environ)
    return _torchrun(options), dict(os.environ)


def _torchrun(options: LauncherOptions) -> list[str]:
    # Static ranks: node 0 holds the store, and the others retry until it listens.
    host, port = peers.address()
    return [
        *(sys.executable, "-m", "torch.distributed.run", "--no-python", "--max-restarts=0"),
        f"--nnodes={options.nodes}",
        f"--nproc-per-node={options.processes}",
        f"--node-rank={node_rank()}",
        f"--master-addr={host}",
        f"--master-port={port}",
        f"--rdzv-conf=timeout={RENDEZVOUS_SECONDS}",
        *rank.command(),
    ]


def _open_mpi(options: LauncherOptions) -> tuple[list[str], dict[str, str]]:
    workers, agent = hosts(options), str(ssh.client())
    # The operators' variables are Open MPI 4's, so each is given to 5 under its own name, or as a flag.
    environ = {name: value for name, value in os.environ.items() if not name.startswith("OMPI_MCA_orte_")}
    environ.pop("OMPI_MCA_plm_rsh_args", None)
    environ.update(
        OMPI_MCA_plm_rsh_agent=agent,
        OMPI_MCA_plm_rsh_no_tree_spawn="1",
        # mpirun would wait for ever for a daemon that had detached itself, and then died.
        OMPI_MCA_orte_leave_session_attached="1",
        OMPI_MCA_plm_rsh_num_concurrent=str(len(workers) + 1),  # It refuses over 128 attached by default.
        OMPI_MCA_regx="naive",  # The default compression of host names mangles those with several numbers.
        OMPI_MCA_orte_keep_fqdn_hostnames="1",
        PRTE_MCA_plm_ssh_agent=agent,
        PRTE_MCA_plm_ssh_no_tree_spawn="1",
        PRTE_MCA_prte_keep_fqdn_hostnames="1",
    )
    return [
        *("mpirun", "--host", ",".join(f"{host}:{options.processes}" for host in workers)),
        *("-np", str(options.nodes * options.processes), "--map-by", "slot", "--bind-to", "none"),
        *("--wdir", str(Path.cwd()), *rank.command(workers[0])),
    ], environ


def _intel_mpi(options: LauncherOptions) -> tuple[list[str], dict[str, str]]:
    prefix = os.environ.get("I_MPI_ROOT", INTEL_PREFIX)
    environ = os.environ | {
        "I_MPI_ROOT": prefix,
        "I_MPI_HYDRA_BOOTSTRAP": "ssh",
        "I_MPI_HYDRA_BOOTSTRAP_EXEC": str(ssh.client()),
        "I_MPI_HYDRA_BRANCH_COUNT": "0",
        # Given an interface, workers call back by its address, so this pod's name needn't resolve.
        "I_MPI_HYDRA_IFACE": os.environ.get("I_MPI_HYDRA_IFACE", POD_INTERFACE),
        "I_MPI_PIN": "0",
    }
    # With -genvnone workers keep their own variables, which unlike the launcher's describe a training pod.
    return [
        *(f"{prefix}/bin/mpiexec.hydra", "-localhost", os.environ[variables.POD_IP], "-genvnone"),
        *("-ppn", str(options.processes), "-n", str(options.nodes * options.processes)),
        *rank.command(hosts(options)[0]),
    ], environ
