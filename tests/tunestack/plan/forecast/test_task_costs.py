"""What KTO and a reward model add to the forecast."""

import json

from stacks.workloads.workload import Workload
from tunestack.plan.forecast.models import ModelFinder
from tunestack.plan.forecast.run import Forecast


def test_a_reward_model_takes_its_weights_on_each_device_and_kto_two_more_passes(workspace, forecast):
    weights = forecast().fit.model.shape.parameters * 2  # which writes the model's folder
    rows = [{"prompt": "a " * 500, "chosen": "b", "rejected": "c"}] * 40
    workspace.write("data/rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    workspace.write("own.py", "def one(**_): ...")

    def of(name="x", **keys):
        workspace.experiment(name, model="model", environments=["dev"], compute={"pool": "l4"}, **keys)
        run = workspace.load(name=name, env="dev")
        return Forecast.of(Workload(workspace.target(), run), ModelFinder(offline=True))

    assert "loss" not in of("judge", task="reward").fit.need.parts
    judged = of(task="grpo", rewards=["run://judge"])
    assert judged.fit.need.parts["reward models"] == weights
    assert "reward models" not in of(task="grpo", rewards=["own.py:one"]).fit.need.parts
    kto, without_kl = (of(task="kto", trl={"loss_type": loss}) for loss in ("kto", "apo_zero_unpaired"))
    assert kto.work.rows == 80 and kto.duration.hours[1] > without_kl.duration.hours[1]
