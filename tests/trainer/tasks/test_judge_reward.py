# ruff: noqa: F811

import pytest

from tests.fixtures.judge import by_length, completion, judge  # noqa: F401
from trainer.inference.scoring.judge.client import JudgeClient, JudgeRefused
from trainer.spec.judge import Judge
from trainer.tasks import judge_reward


def test_an_unreadable_verdict_gets_its_groups_mean_until_there_are_no_others(judge, monkeypatch):
    monkeypatch.setattr(judge_reward, "MOST_UNREADABLE_IN_A_ROW", 6)
    judge.script = lambda material: completion("Hm.") if material["answer"] == "?" else by_length(material)
    reward = judge_reward.JudgeReward(JudgeClient(Judge(**judge.block), None), 3)

    def rewards(*texts):
        turns = [[{"content": f"<think>So.</think>{text}", "text": text, "tool_calls": []}] for text in texts]
        return reward(["Go."] * len(texts), turns, ["Gone."] * len(texts), lambda *_: None)

    assert rewards("?", "?", "?") == [None] * 3
    assert rewards("", "?", "four", "?", "x", "?") == [0, 0.2, 0.4, 0.1, 0.1, 0.1]
    assert rewards("?", "?", "?") == [None] * 3 and judge.asked[0]["reference"] == "Gone."
    with pytest.raises(JudgeRefused, match="none of the last 6 verdicts"):
        rewards("?", "?", "?")
