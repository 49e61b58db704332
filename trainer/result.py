"""`result.json`, and the same for the reader at the terminal."""

from __future__ import annotations

from typing import Any

from trainer import answers
from trainer.progress import History
from trainer.run_folder import RunFolder


def report_result(folder: RunFolder, history: History, samples: list[dict[str, str]]) -> None:
    result: dict[str, Any] = {
        "steps": len(history.steps),
        "tokens": sum(line["tokens"] for line in history.steps),
        "seconds": round(sum(line["seconds"] for line in history.steps), 2),
        "loss": history.latest["loss"],
    }
    lines = [answers.show(sample) + "\n" for sample in samples]
    for name in "eval_loss", "eval_reward":
        if name in history.before and name in history.latest:
            before, after = history.before[name], history.latest[name]
            result |= {f"{name}_before": before, f"{name}_after": after}
            lines.append(f"held-out {name.removeprefix('eval_')}: {before:.4f} before, {after:.4f} after")
    lines.append(f"trained for {result['steps']} steps; the result is in {folder.model}")
    folder.finish({**result, "samples": samples})
    print("\n".join(lines), flush=True)
