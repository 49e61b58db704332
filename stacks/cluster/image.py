"""Creates the registry, and has Cloud Build make the trainer's images in it during the deploy."""

from cdktf_cdktf_provider_google.artifact_registry_repository import ArtifactRegistryRepository
from cdktf_cdktf_provider_google.artifact_registry_repository_iam_member import (
    ArtifactRegistryRepositoryIamMember,
)
from cdktf_cdktf_provider_google.project_iam_member import ProjectIamMember
from cdktf_cdktf_provider_google.service_account import ServiceAccount
from cdktf_cdktf_provider_google.storage_bucket import StorageBucket, StorageBucketLifecycleRule
from cdktf_cdktf_provider_google.storage_bucket_iam_member import StorageBucketIamMember
from constructs import Construct

from stacks.cluster.stack import Dependencies, Stack, local_exec, trigger, waive


class TrainerImages(Construct):
    """The image registry, and the builds of the trainer's images that a deploy runs."""

    def __init__(self, stack: Stack, *, after: Dependencies) -> None:
        super().__init__(stack, "image")
        target = stack.target
        # No clean-up policy: a run that is restarted pulls the image that it began with.
        registry = ArtifactRegistryRepository(
            self,
            "registry",
            repository_id=target.prefix,
            location=target.region,
            format="DOCKER",
            depends_on=after,
        )
        waive(registry, CKV_GCP_84="The images hold only open-source code, so Google's own keys suffice")
        # Apart from the results, which the build has no business with, and which any run can write to.
        self.sources = sources = StorageBucket(
            self,
            "sources",
            name=f"{target.project}-{target.account_id('build')}",
            location=target.region.upper(),
            uniform_bucket_level_access=True,
            public_access_prevention="enforced",
            lifecycle_rule=[StorageBucketLifecycleRule(action={"type": "Delete"}, condition={"age": 7})],
            force_destroy=True,
            depends_on=after,
        )
        scratch = "It holds only copies of the trainer's source, for a week"
        waive(sources, CKV_GCP_62=scratch, CKV_GCP_78=scratch)
        # Without an account of its own, a build runs as the Compute default account.
        account = ServiceAccount(
            self,
            "builder",
            account_id=target.account_id("build"),
            display_name=f"Builds the images of {target.prefix}",
            depends_on=after,
        )
        grants: Dependencies = [
            ArtifactRegistryRepositoryIamMember(
                self,
                "push",
                repository=registry.name,
                location=target.region,
                role="roles/artifactregistry.writer",
                member=account.member,
            ),
            StorageBucketIamMember(
                self, "read", bucket=sources.name, role="roles/storage.objectViewer", member=account.member
            ),
            ProjectIamMember(
                self, "log", project=target.project, role="roles/logging.logWriter", member=account.member
            ),
        ]
        environment = target.environment
        for device in sorted({environment.node(pool).device for pool in environment.pools}):
            image = target.trainer_image(device)
            build = trigger(self, device, {"image": image, "registry": registry.create_time}, grants)
            # The provider has no resource that runs a build.
            local_exec(
                build, "stacks.cloud.cloud_build", target.project, account.email, sources.name, device, image
            )
