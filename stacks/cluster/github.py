"""Creates the Google identities of the GitHub workflows, which sign in with GitHub's token and no key."""

from collections.abc import Mapping, Sequence

from cdktf_cdktf_provider_google.iam_workload_identity_pool import IamWorkloadIdentityPool
from cdktf_cdktf_provider_google.iam_workload_identity_pool_provider import IamWorkloadIdentityPoolProvider
from cdktf_cdktf_provider_google.project_iam_member import ProjectIamMember
from cdktf_cdktf_provider_google.project_service import ProjectService
from cdktf_cdktf_provider_google.service_account import ServiceAccount
from cdktf_cdktf_provider_google.service_account_iam_member import ServiceAccountIamMember
from cdktf_cdktf_provider_google.storage_bucket_iam_member import StorageBucketIamMember
from constructs import Construct

from stacks.cluster.planner import grant_planning
from stacks.cluster.stack import Dependencies, Stack, waive

PLAN_ROLES = ("iam.workloadIdentityPoolViewer",)  # beside those of `grant_planning`
DEPLOY_ROLES = (
    "compute.viewer",
    "artifactregistry.admin",
    "cloudbuild.builds.editor",
    "compute.networkAdmin",
    "compute.securityAdmin",
    "container.admin",
    "file.editor",
    "iam.roleAdmin",
    "iam.serviceAccountAdmin",
    "iam.serviceAccountUser",
    "iam.workloadIdentityPoolAdmin",
    "resourcemanager.projectIamAdmin",
    "secretmanager.admin",
    "serviceusage.serviceUsageAdmin",
    "storage.admin",
)
USES_ACCOUNTS = ("cloudbuild.builds.editor", "iam.serviceAccountAdmin", "iam.serviceAccountUser")
# A token's `stage` is "deploy" only for code that is on the branch. `pull_request_target` has its ref too.
STAGE = (
    "assertion.ref == 'refs/heads/{branch}' "
    "&& assertion.event_name in ['push', 'schedule', 'workflow_dispatch']"
    " ? 'deploy' : 'plan'"
)


class GitHubIdentities(Construct):
    """The workflows' service accounts: any workflow may plan, and only those of one branch may deploy."""

    def __init__(self, stack: Stack, buckets: Mapping[str, str], *, after: Dependencies) -> None:
        super().__init__(stack, "github")
        target = stack.target
        github, state = target.environment.github, target.environment.state_bucket
        assert github and state
        apis = [
            ProjectService(self, f"api_{api}", service=f"{api}.googleapis.com", disable_on_destroy=False)
            for api in ("iamcredentials", "sts")
        ]
        after = [*after, *apis]
        pool = IamWorkloadIdentityPool(
            self, "pool", workload_identity_pool_id=target.prefix, depends_on=after
        )
        provider = IamWorkloadIdentityPoolProvider(
            self,
            "provider",
            workload_identity_pool_id=pool.workload_identity_pool_id,
            workload_identity_pool_provider_id="github",
            oidc={"issuer_uri": "https://token.actions.githubusercontent.com"},
            # By id, because anyone may take a name that its owner has given up.
            attribute_condition=f"assertion.repository_id == '{github.repository_id}'",
            attribute_mapping={
                "google.subject": "assertion.repository_id + '/' + assertion.run_id",
                "attribute.repository_id": "assertion.repository_id",
                "attribute.stage": STAGE.format(branch=github.branch),
            },
        )
        waive(provider, CKV_GCP_125="It wants the repository by name; its id is the stricter condition")

        grants: Dependencies = []

        def account(name: str, attribute: str, roles: Sequence[str]) -> str:
            created = ServiceAccount(
                self,
                name,
                account_id=target.account_id(name),
                display_name=f"GitHub, to {name} {target.prefix}",
                depends_on=after,
            )
            ServiceAccountIamMember(
                self,
                f"{name}_sign_in",
                service_account_id=created.name,
                role="roles/iam.workloadIdentityUser",
                member=f"principalSet://iam.googleapis.com/{pool.name}/attribute.{attribute}",
            )
            for role in roles:
                grant = ProjectIamMember(
                    self,
                    f"{name}_{role.replace('.', '_')}",
                    project=target.project,
                    role=f"roles/{role}",
                    member=created.member,
                )
                if role in USES_ACCOUNTS:
                    reason = "A deploy creates the nodes' and the build's accounts, and acts as them"
                    waive(grant, CKV_GCP_41=reason, CKV_GCP_49=reason)
                grants.append(grant)
            return created.member

        deployer = account("deploy", "stage/deploy", DEPLOY_ROLES)
        # The state bucket may be another project's.
        StorageBucketIamMember(
            self, "deploy_state", bucket=state, role="roles/storage.admin", member=deployer
        )
        planner = account("plan", f"repository_id/{github.repository_id}", PLAN_ROLES)
        grant_planning(self, target, planner, {"state": state, **buckets}, grants)
