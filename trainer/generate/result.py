"""Finishes a run of `task: generate`: joins its saved parts into whole files, and writes result.json."""

import os
from contextlib import suppress
from pathlib import Path

from trainer import variables
from trainer.checkpoints.answers import FILES, AnswerStore
from trainer.runs import answers, integrity
from trainer.runs.folder import ANSWERS_JSONL, ENDED_JSON, METRICS_JSONL, RESULT_JSON, RUN_JSON, write_json
from trainer.storage.base import RunStorage


def write_result(storage: RunStorage, store: AnswerStore, scratch: Path) -> None:
    folder, joined, counts = storage.folder, store.joined(), dict(store.counts)
    for name in FILES:
        storage.put(name, joined / name)
    folder.write_lines(METRICS_JSONL, store.metrics())
    folder.describe(store.description | {integrity.ANSWER_FILES: integrity.checksums(joined)})
    result = {
        "steps": sum(counts.values()),
        "tokens": sum(part.tokens for part in store.parts),
        "seconds": round(sum(part.seconds for part in store.parts), 2),
        "answers": counts,
    }
    lines = [answers.summary(counts), f"the answers are in {folder.path / ANSWERS_JSONL}"]
    if url := os.environ.get(variables.COPY_URL):  # first, so that a copy that fails is tried again
        from trainer.storage.bucket import BucketStorage

        bucket = BucketStorage(folder, url)
        for name in *FILES, RUN_JSON, METRICS_JSONL:
            bucket.put(name, folder.path / name)
        bucket.remove(ENDED_JSON)
        write_json(scratch / RESULT_JSON, result)
        bucket.put(RESULT_JSON, scratch / RESULT_JSON)
        lines.append(f"they were copied to {url}")
    folder.write(RESULT_JSON, result)
    print("\n".join(lines), flush=True)
    with suppress(OSError):  # The run is finished all the same.
        store.remove()
