"""The built-in scores, and the keys that name them."""

import pytest

from trainer.inference.scoring.built_in import SCORES, ScoreError
from trainer.runs.ranking import best_step, evaluations_since_best


@pytest.mark.parametrize(
    ("score", "answer", "reference", "value"),
    [
        ("exact_match", " billing\n", "billing", 1),
        ("exact_match", "Billing", "billing", 0),
        ("exact_match", "billing.", "billing", 0),
        ("contains", "It goes to billing, I think.", "billing", 1),
        ("contains", "shipping", "billing", 0),
        ("contains", "That is invalid.", "valid", 0),
        ("contains", "invalid, or valid?", "valid", 1),
        ("contains", "non-urgent", "urgent", 0),
        ("contains", "I can't", "can", 0),
        ("contains", "It is 'billing'.", "billing", 1),
        ("contains", "room 70", "7", 0),
        ("contains", "7.5 or 0.7 or -7 or 7,000", "7", 0),
        ("contains", "It is 7.", "7", 1),
        ("contains", "use C++, I say", "C++", 1),
        ("contains", "неверно", "верно", 0),
        ("contains", "कमी", "कम", 0),
        ("contains", "答案是猫。", "猫", 1),
        ("contains", "答案是7个", "7", 1),
        ("contains", "cafe\N{COMBINING ACUTE ACCENT}", "café", 1),
        ("number", "3 boxes of 400 make $1,200.00.", "400 * 3\n#### 1200", 1),
        ("number", "1200, or perhaps 12", "1200", 0),
        ("number", "It falls to \N{MINUS SIGN}5", "-5", 1),
        ("number", "5", "-5", 0),
        ("number", "pages 3-5", "5", 0),
        ("number", "1,2,3", "3", 0),
        ("number", "at 3:45", "7:45", 0),
        ("number", "at 3:45.", "3:45", 1),
        ("number", "on 1.5.2024", "2.5.2024", 0),
        ("number", "9 - 4 = 5", "5", 1),
        ("number", r"so \boxed{18{,}300}, from 2 lots", "18300", 1),
        ("number", r"\boxed{27\,900}", "27900", 1),
        ("number", r"\boxed{3{,}150}", r"\boxed{8{,}150}", 0),
        ("number", r"\boxed{\$1,200.50}", "1200.5", 1),
        ("number", r"\boxed{12 \text{ eggs}}", "12", 1),
        ("number", r"\boxed{2 + \sqrt{3}}", r"\boxed{1 + \sqrt{3}}", 0),
        ("number", r"\boxed{\frac{\sqrt{2}}{2}}", r"$\frac{1}{\sqrt{2}}$", 1),
        ("number", r"3\pi", r"2\pi", 0),
        ("number", "2/5", "3/5", 0),
        ("number", "2/5", "5", 0),
        ("number", r"\frac{2}{5}", "0.4", 1),
        ("number", "2 1/2 cups", "2.5", 1),
        ("number", "2½", "5/2", 1),
        ("number", "1/3", "0.333333", 0),
        ("number", "0.0000001", "0.0000002", 0),
        ("number", "12345678901234567890", "12345678901234567891", 0),
        ("number", "a loss of -€8", "-8", 1),
        ("number", "2,5", "9,5", 0),
        ("number", "2,5", "2.5", 1),
        ("number", "0,125", "0.125", 1),
        ("number", "1.200,50 €", "1200.5", 1),
        ("number", "1 000", "2 000", 0),
        ("number", "₹1,50,000", "150000", 1),
        ("number", "1.5e-3", "0.0015", 1),
        ("number", "2e3", "3", 0),
        ("number", "1.5 x 10^3", "1500", 1),
        ("number", "2^10", "10", 0),
        ("number", "2¹⁰", "1024", 1),
        ("number", "5 m^2", "7 m^2", 0),
        ("number", "5 m²", "5", 1),
        ("number", "5 million", "5 billion", 0),
        ("number", "$1.5 million", "1,500,000", 1),
        ("number", "12.5%", "12.5", 1),
        ("number", "007", "7", 1),
        ("number", "٤٢", "42", 1),
        ("number", "1e99999999999", "9", 0),
        ("number", r"\boxed{9^{9^{9^{9}}}}", "9", 0),
        ("number", "9" * 5000, "9", 0),
        ("number", "about .5", "0.50", 1),
        ("number", "no idea", "0", 0),
        ("number", r"2 + \sqrt{3}", r"1 + \sqrt{3}", 0),
        ("number", r"It is 1+\sqrt{3}.", r"1 + \sqrt{3}", 1),
        ("number", "12 + 30", "30", 0),
        ("number", "12 + 30", "42", 0),
        ("number", "12 * 3 = **36**", "36", 1),
        ("number", "3 ÷ 2", "1 ÷ 2", 0),
        ("number", "2**3", "8", 1),
        ("number", "on day 1 **42**", "42", 1),
        ("number", "**Day 1** 42", "42", 1),
        ("number", "(1, 2)", "(3, 2)", 0),
        ("number", r"\boxed{(1,2)}", "1.2", 0),
        ("number", "the total (1,200)", "1200", 1),
        ("number", "±3", "3", 0),
        ("number", "1\N{FRACTION SLASH}4", "0.25", 1),
        ("number", "\uff13\uff0e\uff15", "3.5", 1),
        ("number", "\uff0d5", "-5", 1),
        ("number", "\u0663\u066b\u0665", "3.5", 1),
        ("number", "\N{NON-BREAKING HYPHEN}5", "-5", 1),
        ("number", "-€ 5", "-5", 1),
        ("number", r"$- \frac{1}{2}$", "-0.5", 1),
        ("number", "-(1/2)", "-0.5", 1),
        ("number", "negative 5", "-5", 1),
        ("number", "Answer:\n- 5", "5", 1),
        ("number", "1/-4", "-0.25", 1),
        ("number", r"\frac 1 4", "0.25", 1),
        ("number", "sqrt(2)", r"\sqrt2", 1),
        ("number", "√(2)", "2", 0),
        ("number", "3 hundred thousand", "300k", 1),
        ("number", "5 km", "5", 1),
        ("number", "3万", "30000", 1),
        ("number", "3万5千", "7万5千", 0),
        ("number", "5千米", "5", 1),
        ("number", r"\boxed{\text{none}} after 5 tries", "5", 0),
        ("number", r"It goes in \boxed{}: 5", "5", 1),
        ("contains", "C++, C# or C-", "C", 0),
        ("contains", "1 000", "1", 0),
        ("contains", "这不正确", "正确", 0),
        ("contains", "这不正确", "不正确", 1),
        ("contains", "ไม่ใช่", "ใช่", 0),
        ("json", '```json\n{"b": [1.0], "a": "é"}\n```', '{"a": "\\u00e9", "b": [1]}', 1),
        ("json", '{"a": true}', '{"a": 1}', 0),
        ("json", '{"a": 1} and more', '{"a": 1}', 0),
        ("json", "[2, 1]", "[1, 2]", 0),
        ("json", "[" * 100_000, "[]", 0),
        ("json", "null", "null", 1),
        ("rouge_l", "the cat sat down", "The dog sat down quickly, again", 0.6),
        ("rouge_l", "кот сидит", "кот спит", 0.5),
        ("rouge_l", "it is -5", "it is 5", 2 / 3),
        ("rouge_l", "猫が好き", "犬が好き", 0.75),
        ("rouge_l", "मेला पानी", "माली पीना", 0),
        ("rouge_l", "வீடு காடு", "வீடு கோடு", 0.5),
        ("rouge_l", "ดี", "ดู", 0),
        ("rouge_l", "👍", "👍", 1),
        ("rouge_l", "", "anything", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_score_has_its_value(score, answer, reference, value):
    assert SCORES[score](answer, reference) == pytest.approx(value)


@pytest.mark.parametrize("score", ["number", "json"])
def test_a_reference_of_another_kind_is_no_silent_zero(score):
    with pytest.raises(ScoreError):
        SCORES[score]("billing", "billing")


def test_the_best_step_is_the_earliest_of_the_best_and_patience_counts_from_it():
    losses = {2: 0.9, 4: 0.5, 6: 0.5, 8: 0.7}
    lines = [
        {"step": step} | ({"eval_loss": losses[step]} if step in losses else {}) for step in range(1, 10)
    ]
    assert [best_step(lines, "loss", until) for until in (1, 3, 9)] == [None, 2, 4]
    assert [evaluations_since_best(lines[:end], "loss") for end in (1, 4, 6, 9)] == [0, 0, 1, 2]
    assert (
        best_step([{"step": n, "eval_scores/json": v} for n, v in enumerate([0.1, 0.4, 0.2], 1)], "json") == 2
    )
