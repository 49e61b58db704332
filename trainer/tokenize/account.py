"""Describes prepared rows in words: the files that they came from, and what became of them."""

from trainer.datasets.reader import RowCounts
from trainer.datasets.rows import counted, listed
from trainer.tokenize.dataset import TokenizedDataset

MOST_PASSED_OVER = 100  # that are named for one reason


def account(data: TokenizedDataset) -> list[str]:
    return [*inventory(data), *summary(data)]


def inventory(data: TokenizedDataset) -> list[str]:
    """Returns a line for each file, read or not, and for each source's share."""
    lines = []
    for key, counts in (("train", data.counts), ("eval", data.eval_counts or RowCounts())):
        for name, rows in counts.files.items():
            note = f" ({counts.file_notes[name]})" if name in counts.file_notes else ""
            lines.append(f"{name}: {counted(rows, 'row')}{' to evaluate on' if key == 'eval' else ''}{note}")
        reasons: dict[str, list[str]] = {}
        for name, why in data.passed_over.get(key, {}).items():
            reasons.setdefault(why, []).append(name)
        for why, names in reasons.items():
            if len(names) > MOST_PASSED_OVER:
                names[MOST_PASSED_OVER:] = [counted(len(names) - MOST_PASSED_OVER, "more file")]
            lines += [f"{name}: passed over, as {why}" for name in names]
        if counts.unused:
            lines.append(f"data.{key}: not used: {listed(counts.unused)}")
    if len(data.shares) > 1 or data.epoch is not None:
        for path, rows in data.shares:
            lines.append(f"{path}: {rows / len(data.train):.1%} of an epoch, {counted(rows, 'row')}")
    return [*lines, f"the rows' fingerprint is {data.fingerprint}"]


def summary(data: TokenizedDataset) -> list[str]:
    held_out = data.held_out
    to_evaluate = f", {held_out.rows:,} to evaluate on" if held_out.rows else ""
    lines = [f"{counted(len(data.train), 'row')} to train on{to_evaluate}"]
    if data.split_texts:
        lines.append(f"{counted(data.split_texts, 'text')} split into rows of up to {data.longest:,} tokens")
    for key, counts in (("data.train", data.counts), ("data.eval", data.eval_counts or RowCounts())):
        if counts.read and (tally := data.kind.tally(counts.read - sum(counts.dropped.values()), counts.bad)):
            lines.append(f"{key}: {tally}")
        if counts.images:
            lines.append(f"{key}: {counted(counts.images, 'image')}")
        if counts.cut:
            lines.append(f"{key}: {counts.cut:,} of {counts.read:,} rows cut to train.max_length")
        for why, n in counts.dropped.items():
            first = counts.first_dropped[why]
            lines.append(f"{key}: {n:,} of {counts.read:,} rows dropped for {why} (first: {first})")
        for note, n in counts.notes.items():
            first = counts.first_noted[note]
            lines.append(f"warning: {key}: in {n:,} of {counts.read:,} rows, {note} (first: {first})")
    if held_out.trained and not held_out.trained_in_loss:
        lines.append(
            f"{held_out.trained:,} of {held_out.rows:,} held-out rows are trained on, and count in no figure"
        )
    return lines


def result_keys(data: TokenizedDataset) -> dict[str, int]:
    """Returns the `rows` of result.json."""
    both = data.counts, data.eval_counts or RowCounts()
    return {
        "read": sum(counts.read for counts in both),
        "cut": sum(counts.cut for counts in both),
        "dropped": sum(sum(counts.dropped.values()) for counts in both),
    }
