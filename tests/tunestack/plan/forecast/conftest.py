import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from stacks.workloads.workload import Workload
from tests.fixtures.configs import LLAMA_8B
from tunestack.plan.forecast.models import ModelFinder
from tunestack.plan.forecast.run import Forecast

STATED = {"epochs": 1, "global_batch_size": 16}


@pytest.fixture
def forecast(workspace):
    """Writes the experiment `x`, whose model is a folder without weights, and a word a token."""

    def of(config=LLAMA_8B, rows=40, words=1023, **keys):
        tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        workspace.write("model/tokenizer.json", tokenizer.to_str())
        workspace.write("model/config.json", config if isinstance(config, str) else json.dumps(config))
        workspace.write(
            "data/rows.jsonl",
            "".join(json.dumps({"text": f"{n} " + "a " * (words - 1)}) + "\n" for n in range(rows)),
        )
        keys["train"] = {} if keys.pop("defaults", False) else STATED | keys.get("train", {})
        compute = {"pool": "l4"} | keys.pop("compute", {})
        workspace.experiment(**{"model": "model", "environments": ["dev"], "compute": compute} | keys)
        return Forecast.of(Workload(workspace.target(), workspace.load(env="dev")), ModelFinder(offline=True))

    return of
