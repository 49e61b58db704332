import yaml
from typer.testing import CliRunner

from tunestack.cli import app


def test_the_experiment_goes_to_standard_output_and_the_notes_to_standard_error(tmp_path):
    (tmp_path / "sft.yaml").write_text("model_name_or_path: org/m\ndataset_name: org/d\npush_to_hub: true\n")
    result = CliRunner().invoke(app, ["import", str(tmp_path / "sft.yaml"), "--devices", "2"])
    assert yaml.safe_load(result.stdout)["train"]["global_batch_size"] == 16
    assert "sft.yaml:3: push_to_hub: not carried over" in result.stderr
