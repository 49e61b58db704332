import pytest

from stacks.workloads import checks
from tests.fixtures.workspace import DEV

TUNE = ("model=Qwen/Qwen2.5-1.5B-Instruct", "compute.runtime=torchtune")
WITH_KUEUE = ["jobset", "kubeflow-trainer", "kueue"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["compute.pool=null"], "dev has several pools; choose from"),
        (["compute.pool=l44"], "dev has no pool 'l44'; did you mean 'l4'?"),
        (["compute.nodes=5"], "the pool has at most 4; lower it, or raise pools.l4.max_nodes in dev"),
        (["compute.processes_per_node=3"], "a l4 node has 2"),
        (["compute.cpus_per_node=24"], "has 22 CPUs free"),
        (["compute.pool=t4", "train.precision=bf16"], "a t4 has no bf16; use fp16"),
        (["compute.pool=t4", "compute.attention=flash"], "a t4 has no flash attention"),
        (["compute.runtime=deepspeed", "compute.kind=job"], "needs kind: trainjob, not job"),
        (["compute.runtime=jax"], "add a `script` for jax"),
        (["compute.pool=cpu", "compute.mpi=intel"], "Intel MPI needs kind: mpijob"),
        (["compute.kind=mpijob", "compute.mpi=intel"], "only in the CPU image"),
        (["compute.storage=nfs"], "dev has no NFS"),
        (["env_vars.PET_NNODES=2"], "is set for you"),
        (["env_vars.OMPI_MCA_plm_rsh_args=x"], "is set for you"),
        (["env_vars.HF_TOKEN=none"], "is a secret of dev"),
        (["env_vars.HF_TOKEN=x"], "looks like a credential"),
        (["compute.runtime=torchtune"], "has no torchtune runtime; choose from meta-llama/Llama-3.2-1B"),
        ([*TUNE, "compute.nodes=2"], "on one node"),
        ([*TUNE, "args=[output_dir=/x]"], "a path that the operator manages"),
        ([*TUNE, "method=qlora"], "QLoRA only for Llama, on one GPU"),
        ([*TUNE, "train.schedule=linear"], "train.schedule: isn't passed to torchtune"),
        ([*TUNE, "train.global_batch_size=3"], "a multiple of 2"),
        ([*TUNE, "compute.pool=cpu"], "need a GPU"),
        ([*TUNE, "data.columns={prompt: '${a}', completion: b}"], "torchtune would misread '${a}'"),
    ],
)
def test_what_cannot_run_is_refused_with_the_fix(workspace, overrides, expected):
    workspace.experiment(compute={"pool": "l4"})
    (problem,) = workspace.problems(*overrides, env="dev")
    assert expected in problem


@pytest.mark.parametrize(
    ("kind", "operator"), [("jobset", "jobset"), ("mpijob", "mpi"), ("trainjob", "kubeflow-trainer")]
)
def test_a_kind_needs_its_operator(workspace, kind, operator):
    workspace.write("environments/dev.yaml", DEV | {"operators": []})
    workspace.experiment(compute={"pool": "l4", "kind": kind})
    (problem,) = workspace.problems(env="dev")
    assert f"add {operator} to its operators, or use kind: job" in problem


@pytest.mark.parametrize(("supervised", "kind"), [(False, "mpijob"), (False, "jobset"), (True, "mpijob")])
def test_an_mpijob_without_the_supervisor_gets_a_warning(workspace, supervised, kind):
    workspace.write("environments/dev.yaml", DEV | {"supervisor": {"enabled": supervised}})
    workspace.experiment(compute={"pool": "l4", "kind": kind})
    assert any(checks.warnings(workspace.target(), workspace.load())) == (kind == "mpijob" and not supervised)


@pytest.mark.parametrize(("overrides", "queued"), [(TUNE, False), (["compute.kind=trainjob"], True)])
def test_kueue_admits_every_trainjob_but_torchtunes(workspace, overrides, queued):
    workspace.write("environments/dev.yaml", DEV | {"operators": WITH_KUEUE})
    workspace.experiment(compute={"pool": "l4"})
    assert ("kueue.x-k8s.io/queue-name" in workspace.render(*overrides)[-1]["metadata"]["labels"]) == queued


def test_torchtune_is_refused_where_only_kueue_could_get_it_a_node(workspace):
    pools = {"flex": {"gpu": "l4", "capacity": "flex-start", "max_nodes": 2}}
    workspace.write("environments/dev.yaml", DEV | {"operators": WITH_KUEUE, "pools": pools})
    workspace.experiment()
    (problem,) = workspace.problems(*TUNE, env="dev")
    assert "compute.pool: gets its nodes through Kueue" in problem


def test_queued_provisioning_ends_at_seven_days(workspace):
    pools = {"p": {"gpu": "l4", "capacity": "flex-start", "max_nodes": 2}}
    workspace.write("environments/dev.yaml", DEV | {"pools": pools})
    workspace.experiment()
    assert workspace.load("compute.max_hours=168", env="dev")
    (problem,) = workspace.problems("compute.max_hours=169", env="dev")
    assert "seven days; lower it to 168" in problem


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"secret": "JUDGE_KEY"}, "eval.judge.secret: isn't a secret of dev; list it"),
        ({"url": "http://localhost:8080/v1"}, "eval.judge.url: in a pod, localhost:8080 is the pod itself"),
        (
            {"url": f"https://judge.example/sk-{'a1' * 16}/v1"},
            "eval.judge: holds what looks like a credential",
        ),
    ],
)
def test_a_judge_that_the_pods_could_not_ask_is_refused(workspace, keys, expected):
    judge = {"url": "https://judge.example/v1", "model": "m", "rubric": "Kind.", "secret": "HF_TOKEN"}
    grpo = {"task": "grpo", "rewards": ["judge"], "environments": ["dev"], "compute": {"pool": "l4"}}
    workspace.experiment(**grpo, eval={"judge": judge})
    assert workspace.render()
    workspace.experiment(**grpo, eval={"judge": judge | keys})
    (problem,) = workspace.problems(env="dev")
    assert expected in problem
