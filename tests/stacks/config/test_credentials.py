import pytest

from stacks.config.credentials import in_arguments, is_credential
from tunestack.plan.review.runs import RunChange, RunVersion

HUB_TOKEN = "hf_" + "aB3" * 11


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "tr0ub4dor") for name in ("HF_TOKEN", "hf_token", "DB_PASSWORD", "PGPASSWORD", "GH_PAT")),
        *(
            (name, "0123abcd")
            for name in ("WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "CLIENT_SECRET", "TOKEN_2")
        ),
        *((name, "0123456789abcdef") for name in ("KAGGLE_KEY", "SECRET_KEY_BASE", "WANDB_API_KEY_PROD")),
        ("AWS_SECRET_ACCESS_KEY", "/" + "aB3" * 13),
        ("PIP_EXTRA_INDEX_URL", "https://0123456789abcdef@example.com/simple"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Basic dTpw"),
        ("DB_PASS", "123456"),
        ("NOTE", HUB_TOKEN),
        ("HEADERS", "Authorization: Bearer " + "x" * 20),
        ("DATABASE_URL", "postgres://user:tr0ub4dor@example.com/db"),
        ("DATA", "https://example.com/rows?X-Goog-Signature=0123abcd"),
        ("ACCOUNT", '{"private_key": "-----BEGIN PRIVATE KEY-----"}'),
    ],
)
def test_a_credential_is_known_by_its_name_or_its_form(name, value):
    assert is_credential(name, value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "4096") for name in ("MAX_TOKENS", "MAX_NEW_TOKENS", "TOKEN_BUDGET", "LOSS_PER_TOKEN")),
        ("TOKENIZERS_PARALLELISM", "false"),
        ("MAX_TOKEN", "512"),
        ("RESPONSE_TOKEN", "### Response:"),
        ("PLACEHOLDER_TOKEN", "sks"),
        ("OPENAI_API_KEY", "EMPTY"),
        ("HUB_TOKEN", "$HF_TOKEN"),
        ("SECRET_NAME", "wandb"),
        ("CACHE_KEY", "llama-3-8b_v2"),
        ("EOS_TOKEN", "END"),
        ("THINK_TOKEN", "<think>"),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/var/secrets/key.json"),
        ("SORT_KEY", "length"),
        ("BYPASS", "cache"),
        ("MLFLOW_TRACKING_URI", "https://example.com:5000/a@b"),
        ("WANDB_PROJECT", "task-specific-fine-tuning-of-small-models"),
    ],
)
def test_a_setting_is_none(name, value):
    assert not is_credential(name, value)


def test_arguments_are_read_with_their_flags():
    arguments = ["--hf-token", "abc", "--max-tokens", "512", "api_key=abc", "--use-auth", "--lr=1", HUB_TOKEN]
    assert list(in_arguments(arguments)) == [1, 4, 7]


def test_each_is_refused_at_its_line_with_the_way_to_a_secret_and_never_shown(workspace):
    workspace.write("program.py", "pass")
    lines = [
        "script: program.py",
        "env_vars:",
        "  MAX_TOKENS: '9'",
        f"  KEY: {HUB_TOKEN}",
        f"args: [{HUB_TOKEN}]",
    ]
    workspace.write("experiments/x.yaml", "\n".join(lines))
    variable, argument = workspace.problems()
    assert (
        variable.startswith("experiments/x.yaml:4: env_vars.KEY") and "tunestack secret set KEY" in variable
    )
    assert argument.startswith("experiments/x.yaml:5: args") and HUB_TOKEN not in variable + argument


def test_the_review_hides_one_that_an_earlier_deploy_stored():
    def version(keys):
        return RunVersion("x/1", keys)

    before = {"env_vars.HF_TOKEN": "abc", "env_vars.NOTE": "a", "args": ["--password", "abc"]}
    assert RunChange(version(before), version({})).differences == {
        "args": (["--password", "(hidden)"], None),
        "env_vars.HF_TOKEN": ("(hidden)", None),
        "env_vars.NOTE": ("a", None),
    }
