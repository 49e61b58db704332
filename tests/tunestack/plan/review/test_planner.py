"""The review as the planner makes it: under the real RBAC, and within the grants that the deploy has made."""

import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.fixtures.cluster import Site, control_plane
from tests.fixtures.discovery import DOCUMENTS, method_for
from tests.fixtures.google import NUMBER, PROJECT, google_cloud
from tests.fixtures.iam import holds
from tests.fixtures.run_folders import run_files

pytestmark = [pytest.mark.slow, pytest.mark.deploys, pytest.mark.usefixtures("deploy_tools")]

PLANNER, BUCKET = f"ts-dev-plan@{PROJECT}.iam.gserviceaccount.com", f"{PROJECT}-tunestack-dev"
ENVIRONMENT = {
    "project": PROJECT,
    "region": "us-central1",
    "state_bucket": "acme-state",
    "github": {"repository_id": 42, "project_number": int(NUMBER)},
    "pools": {"l4": {"gpu": "l4"}},
    "operators": [],
}
# Where a permission isn't named after the method that needs it, or comes with a predefined role.
PERMISSIONS = {
    "cloudbilling.projects.getBillingInfo": "resourcemanager.projects.get",
    "container.nodePools.get": "container.clusters.get",
    "container.nodePools.list": "container.clusters.get",
    "iam.providers.get": None,
    "iam.workloadIdentityPools.get": None,
}


def may_read(google, bucket, name):
    return any(
        holds(binding["condition"]["expression"], bucket, name)
        for binding in google.policies.get(f"storage/b/{bucket}/iam", {}).get("bindings", ())
        if f"serviceAccount:{PLANNER}" in binding["members"] and binding["role"].endswith("objectViewer")
    )


def allowed(google, verb, url):
    service, _, path = re.sub("^/(upload/|download/)?", "", urlsplit(url).path).partition("/")
    if service not in DOCUMENTS:
        return verb == "GET" and may_read(google, service, unquote(path))
    path = re.sub(r"^(v1/)+", "", path)
    if service == "storage":
        inside = re.fullmatch(r"b/([^/]+)/o/(.+)", path)
        key = inside and (inside[1], unquote(inside[2]))
        return verb == "GET" and (key not in google.objects or may_read(google, *key))  # It may list them.
    api, *_, kind, action = method_for(service, verb, path).about["id"].split(".")
    name = f"{api.replace('cloudresource', 'resource')}.{kind}.{action}"
    [role] = google.named("roles").values()
    return PERMISSIONS.get(name, name) in (None, *role["includedPermissions"])


def test_the_planner_gets_the_deployers_review_and_can_read_no_row(tmp_path):
    with control_plane(tmp_path / "cluster", users=[PLANNER]) as cluster, google_cloud(cluster) as cloud:
        google, variables = cloud
        site = Site(cluster, tmp_path / "workspace", "tunestack-dev", variables | {"HF_HUB_OFFLINE": "1"})
        site.write("environments/dev.yaml", ENVIRONMENT)
        site.experiment("tune")
        site.tunestack("up", "--env", "dev", "--yes", "--no-forecast")
        [run] = (job.replace("-", "/") for job in site.get("jobs") if job.startswith("tune-"))
        for file, text in (run_files(run, result={}) | {"logs/node-0.log": "a row"}).items():
            google.objects[BUCKET, f"runs/{run}/{file}"] = text.encode()

        refused, google.project.denied = [], {"storage.objects.get"}
        google.meddle = lambda verb, url: None if allowed(google, verb, url) else refused.append(url) or 403
        site.variables["GOOGLE_OAUTH_ACCESS_TOKEN"] += PLANNER
        site.experiment("tune", train={"epochs": 2})
        review = site.tunestack("plan", "--env", "dev").stdout
        assert f"starts afresh, in place of `{run}`" in review and "### Interrupted" in review
        assert "google_" not in review and "Forbidden" not in review, review
        assert all("result.json" in url for url in refused), refused

        readable = {name.rpartition("/")[2] for b, name in google.objects if may_read(google, b, name)}
        assert readable == {"default.tfstate", "run.json", "metrics.jsonl"}
        assert not may_read(google, "acme-state", "tunestack/dev-base-2/default.tfstate")
        assert not any(b"Say hello" in text for key, text in google.objects.items() if may_read(google, *key))
        for kind, namespace in (
            ("pods", site.namespace),
            ("secrets", site.namespace),
            ("configmaps", "default"),
        ):
            asked = ("auth", "can-i", "list", kind, f"--as={PLANNER}", "-n", namespace)
            assert cluster.kubectl(*asked, check=False).stdout == "no\n"
