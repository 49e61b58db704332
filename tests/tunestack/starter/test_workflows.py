import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml

from stacks.toolchain.programs import Tool
from tests.fixtures.workspace import DEV
from tunestack.commands.workspace import STARTER, init

pytestmark = pytest.mark.slow

GITHUB = Tool("github", ("actionlint=1.7.12", "shellcheck", "gh"))
IDS = {"repository_id": 42, "project_number": 123456789012}


def jobs(workflow):
    return yaml.safe_load((STARTER / f"github/workflows/{workflow}.yml").read_text())["jobs"]


def step(workflow, folder, job=None, **variables):
    """Runs the last step of a job, by default of the workflow's last, as a runner does."""
    job = jobs(workflow)[job or list(jobs(workflow))[-1]]
    path = os.pathsep.join(
        map(str, [GITHUB.prefix() / "bin", Path(sys.executable).parent, os.environ["PATH"]])
    )
    variables = os.environ | {"PATH": path} | variables
    subprocess.run(["bash", "-e", "-c", job["steps"][-1]["run"]], cwd=folder, env=variables, check=True)


def test_actionlint_passes_on_a_new_workspace(tmp_path):
    init(tmp_path)
    (tmp_path / ".git").mkdir()  # by which it finds the workflows
    linter = [GITHUB.program("actionlint"), "-verbose", "-shellcheck", GITHUB.program("shellcheck")]
    done = subprocess.run(linter, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "Found 0 errors in 4 files" in done.stderr


@pytest.mark.parametrize(
    ("event", "only", "names"),
    [("push", "", ["dev", "prod"]), ("schedule", "", ["dev"]), ("", "prod", ["prod"])],
)
def test_each_event_acts_on_its_environments(workspace, event, only, names):
    for name, github in {"dev": IDS | {"nightly_down": True}, "prod": IDS, "mine": None}.items():
        workspace.write(f"environments/{name}.yaml", DEV | {"state_bucket": "state", "github": github})
    output = workspace.root / "output"
    step("environments", workspace.root, EVENT=event, ONLY=only, GITHUB_OUTPUT=str(output))
    assert [found["name"] for found in json.loads(output.read_text().removeprefix("list="))] == names


class Comments(BaseHTTPRequestHandler):
    def answer(self):
        comments = self.server.comments
        if self.command != "GET":
            sent = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.command == "POST":
                comments.append({"id": len(comments), "user": {"login": "github-actions[bot]"}} | sent)
            else:
                comments[int(self.path.rpartition("/")[2])] |= sent
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(comments).encode())

    do_GET = do_POST = do_PATCH = answer

    def log_message(self, *arguments):
        pass


@pytest.fixture
def github(tmp_path):
    """A stand-in that keeps what is posted to it, and the variables that send the real gh there."""
    with HTTPServer(("127.0.0.1", 0), Comments) as server:
        server.comments = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # For this host the real gh speaks plain HTTP, which the proxy variables send to the stand-in.
        proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://127.0.0.1:{server.server_port}")
        variables = proxies | {"GH_HOST": "github.localhost", "GH_TOKEN": "dummy", "HOME": str(tmp_path)}
        variables |= {"NO_PROXY": "", "no_proxy": "", "GH_NO_UPDATE_NOTIFIER": "1", "GH_TELEMETRY": "0"}
        yield server.comments, variables | {"GITHUB_REPOSITORY": "acme/ml", "NAME": "dev"}
        server.shutdown()


def test_one_comment_is_kept_up_to_date_and_never_left_stale(tmp_path, github):
    comments, variables = github
    quoted = {"id": 0, "user": {"login": "octocat"}, "body": "<!-- tunestack review: dev --> mine"}
    comments.append(dict(quoted))
    for review, said in (("first", "first"), ("100%s `$(x)` \\n", "100%s `$(x)` \\n"), ("", "There is none")):
        (tmp_path / "review.md").write_text(review)
        step("review", tmp_path, **variables, RUNNER_TEMP=str(tmp_path), NUMBER="7")
        assert len(comments) == 2 and comments[0] == quoted and said in comments[1]["body"]


def test_the_nightly_teardown_is_started_on_the_branch_that_may_deploy(workspace, github, tunestack):
    posted, variables = github
    workspace.write(
        "environments/dev.yaml", DEV | {"state_bucket": "state", "github": IDS | {"branch": "live"}}
    )
    [listed] = json.loads(tunestack("ci").out)
    assert jobs("teardown")["nightly"]["steps"][-1]["env"]["BRANCH"] == "${{ matrix.env.branch }}"
    step("teardown", workspace.root, "nightly", **variables, BRANCH=listed["branch"])
    assert [(each["ref"], each["inputs"]) for each in posted] == [
        ("live", {"environment": "dev", "if_idle": "true"})
    ]


def test_every_action_and_package_is_pinned():
    text = "".join(file.read_text() for file in (STARTER / "github").rglob("*.yml")).replace("\\\n", "")
    actions = [name for name in re.findall(r"uses: (\S+)", text) if not name.startswith("./")]
    assert actions and all(re.search(r"@[0-9a-f]{40}$", name) for name in actions)
    for line in re.findall(r"pip install (.*)", text):
        named = [word for word in line.split() if not word.startswith(("--", '"$'))]
        assert "--no-deps" in line and all("==" in word for word in named)
