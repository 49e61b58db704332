"""Creates the results bucket and the Filestore share, which Google won't delete while `protected`."""

from cdktf_cdktf_provider_google.filestore_instance import FilestoreInstance, FilestoreInstanceNetworks
from cdktf_cdktf_provider_google.storage_bucket import StorageBucket, StorageBucketLifecycleRule
from constructs import Construct

from stacks.cluster.network import Network
from stacks.cluster.stack import Dependencies, Stack, waive
from stacks.config.target import HUB_CACHE, HUB_CACHE_DAYS
from stacks.workloads.nfs import SHARE
from trainer.runs.folder import RUNS


class ResultsBucket(Construct):
    """The bucket that holds an environment's run folders and uploaded inputs."""

    def __init__(self, stack: Stack, *, protected: bool, after: Dependencies) -> None:
        super().__init__(stack, "results")
        target = stack.target
        # The parts of an upload that Spot cut short are billed, though no listing shows them.
        rules = [
            StorageBucketLifecycleRule(
                action={"type": "AbortIncompleteMultipartUpload"}, condition={"age": 1}
            )
        ]
        copies = {"age": HUB_CACHE_DAYS, "matches_prefix": [f"{HUB_CACHE}/"]}
        rules.append(StorageBucketLifecycleRule(action={"type": "Delete"}, condition=copies))
        if days := target.environment.keep_checkpoints_days:
            # Only a finished run's checkpoints have a custom time: see `trainer.storage.bucket`.
            expired = {"days_since_custom_time": days, "matches_prefix": [f"{RUNS}/"]}
            rules.append(StorageBucketLifecycleRule(action={"type": "Delete"}, condition=expired))
        self.bucket = StorageBucket(
            self,
            "bucket",
            name=target.bucket,
            location=target.region.upper(),
            hierarchical_namespace={"enabled": True},
            uniform_bucket_level_access=True,
            public_access_prevention="enforced",
            # Soft delete would bill every pruned checkpoint for another week.
            soft_delete_policy={"retention_duration_seconds": 0},
            lifecycle_rule=rules,
            force_destroy=not protected,
            depends_on=after,
        )
        waive(
            self.bucket,
            CKV_GCP_62="A mount makes a request for each look at a file, and logging those is billed",
            CKV_GCP_78="A bucket with hierarchical namespace can't keep versions",
        )


class Filestore(Construct):
    """The environment's NFS share, on Filestore."""

    def __init__(
        self, stack: Stack, network: Network | None, *, protected: bool, after: Dependencies
    ) -> None:
        """`network` is None if the environment names an existing one."""
        super().__init__(stack, "nfs")
        target = stack.target
        assert target.environment.nfs
        theirs, connection = target.environment.network, {}
        if network:
            # It picks a free address range, so ours must be taken first.
            name, after = network.vpc.name, [network.subnet]
        else:
            assert theirs
            name = theirs.name
            if theirs.is_shared(target.project):
                name, connection = theirs.path(target.project), {"connect_mode": "PRIVATE_SERVICE_ACCESS"}
        FilestoreInstance(
            self,
            "filestore",
            name=target.prefix,
            location=target.zone,
            tier="BASIC_HDD",
            file_shares={"name": SHARE, "capacity_gb": target.environment.nfs.size_gb},
            networks=[FilestoreInstanceNetworks(network=name, modes=["MODE_IPV4"], **connection)],
            deletion_protection_enabled=protected,
            depends_on=after,
        )
