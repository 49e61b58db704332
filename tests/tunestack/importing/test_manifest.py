import pytest
import yaml

from trainer.errors import BadInput

OPTIONS = ["--model_name_or_path=org/m", "--dataset_name", "org/d", "--per_device_train_batch_size", "3"]
LINE = " ".join(OPTIONS)
FACTORY = "model_name_or_path: org/m\ndataset: tickets\nper_device_train_batch_size: 3\n"


def pod(command, gpus=2, **container):
    resources = {"limits": {"nvidia.com/gpu": gpus}}
    containers = [
        {"name": "proxy", "command": ["envoy"]},
        {"command": command, "resources": resources, **container},
    ]
    return {"spec": {"containers": containers, "hostIPC": True}}


def job(*arguments, **container):
    spec = {"activeDeadlineSeconds": 60, "template": pod(*arguments, **container)}
    return yaml.safe_dump({"apiVersion": "batch/v1", "kind": "Job", "spec": spec})


def shell(script):
    return ["bash", "-euc", script]


@pytest.mark.parametrize(
    ("manifest", "devices"),
    [
        (job(["trl", "sft"], args=OPTIONS), 2),
        (job(["trl", "sft", "--num_processes", "5", *OPTIONS]), 5),
        (job([*shell('# it\'s run by `trl dpo`\nexec trl sft "$@"'), "--"], args=OPTIONS), 2),
        (
            job(shell(f"pip list && torchrun --nproc-per-node 4 \\\n x/sft.py {LINE} 2>&1 | tee log")),
            4,
        ),
        (job(shell(f"echo 'num_processes: 6' > a.yaml; accelerate launch -m trl.scripts.sft {LINE}")), 6),
        (job(["mpirun", "-np", "8", "python", "run_sft.py", *OPTIONS], gpus=0), 8),
        (
            job(
                ["trl", "sft", *OPTIONS[1:], "--model_name_or_path=$(M)"],
                env=[{"name": "M", "value": "org/m"}],
            ),
            2,
        ),
        (
            job(
                shell(f"cat > /t.yaml <<'END'\n{FACTORY}END\nNPROC_PER_NODE=7 llamafactory-cli train /t.yaml")
            ),
            7,
        ),
    ],
    ids=[
        "plain",
        "option",
        "shell arguments",
        "torchrun",
        "accelerate",
        "mpirun",
        "variable",
        "here-document",
    ],
)
def test_the_effective_batch_size_is_kept_however_the_tool_is_started(imported, manifest, devices):
    experiment, _ = imported(manifest)
    assert (experiment["model"], experiment["task"]) == ("org/m", "sft")
    assert experiment["train"]["global_batch_size"] == 3 * devices


def test_every_replica_counts(imported):
    template = pod(["trl", "dpo", *OPTIONS], gpus=4)
    replicas = {"Master": {"template": template}, "Worker": {"replicas": 2, "template": template}}
    experiment, _ = imported(yaml.safe_dump({"apiVersion": "kubeflow.org/v1", "spec": {"specs": replicas}}))
    assert (experiment["task"], experiment["compute"]) == ("dpo", {"nodes": 3})
    assert experiment["train"]["global_batch_size"] == 36


def test_a_config_map_holds_the_settings_and_the_command_line_wins(imported):
    files = {
        "a.yaml": f"{FACTORY}cutoff_len: 64\ndeepspeed: /c/ds.json",
        "ds.json": '{"zero_optimization": {"stage": 2}}',
    }
    config_map = yaml.safe_dump({"apiVersion": "v1", "kind": "ConfigMap", "data": files})
    service = "apiVersion: v1\nkind: Service\n"
    manifest = job(["lmf", "train", "/c/a.yaml", "cutoff_len=128"])
    experiment, notes = imported("---\n".join([config_map, service, manifest]))
    assert (experiment["train"]["max_length"], experiment["compute"]) == (128, {"sharding": "zero2"})
    assert "Service" in notes


def test_the_pods_keys_and_the_options_left_behind_are_listed(imported):
    env = [{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {}}}, {"name": "NCCL_DEBUG", "value": "INFO"}]
    options = [
        *OPTIONS,
        "--use_peft",
        "--lora_target_modules",
        "q_proj",
        "v_proj",
        "--max_steps",
        "-1",
        "--odd-one",
    ]
    experiment, notes = imported(job(["trl", "sft"], args=options, env=env, image="trl"))
    assert experiment["env_vars"] == {"NCCL_DEBUG": "INFO"}
    assert experiment["lora"]["targets"] == ["q_proj", "v_proj"]
    assert {"odd_one", "image", "hostIPC", "activeDeadlineSeconds"} <= notes.keys() and "HF_TOKEN" in notes[
        "env"
    ]


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (job(["python", "mine.py"]), "no container's command runs"),
        (job(["trl", "sft", "--config", "/c/gone.yaml"]), "reads /c/gone.yaml, which was not found"),
        (job(["trl", "sft", *OPTIONS]) + "---\n" + job(["trl", "dpo", *OPTIONS]), "several training jobs"),
    ],
    ids=["no tool", "no config", "two jobs"],
)
def test_a_manifest_that_cannot_be_imported_is_bad_input(imported, manifest, message):
    with pytest.raises(BadInput, match=message):
        imported(manifest)
