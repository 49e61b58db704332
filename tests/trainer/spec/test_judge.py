import pytest

from stacks.config.validation import validate
from trainer.spec.judge import Judge

BLOCK = {"url": "https://judge.example/v1", "model": "m", "rubric": "Kind.", "secret": "KEY"}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"url": "https://me:hunter2@judge.example/v1"}, "url: takes no user"),
        ({"url": "https://judge.example/v1?key=hunter2"}, "url: takes no user"),
        *(
            ({"url": url}, "url: must be a server's base URL")
            for url in (
                "judge.example/v1",
                "ftp://judge",
                "https://judge:99999",
                "https://a`b",
                "https://[::1",
            )
        ),
        ({"url": "http://judge.example/v1"}, "unencrypted; use https"),
        ({"secret": "gsk_hunter2"}, "secret: must be a secret's name"),
        ({"rubric": " \n"}, "rubric: is empty"),
    ],
)
def test_a_wrong_block_is_refused_without_repeating_a_credential(keys, expected):
    (problem,) = validate(Judge, BLOCK | keys)[1]
    assert expected in str(problem) and "hunter2" not in str(problem)


@pytest.mark.parametrize(
    "host", ["localhost:8080", "[::1]", "10.0.0.7", "judge", "judge.ml.svc.cluster.local"]
)
def test_a_private_address_needs_no_tls_and_a_pasted_endpoint_is_shortened(host):
    judge = Judge(**BLOCK | {"url": f"http://{host}/v1/chat/completions/"})
    assert (judge.url, judge.host) == (f"http://{host}/v1", host)
