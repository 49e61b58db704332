"""`tunestack predict` against a script with padded batches of transformers' `generate`, and its memory.

    python -m benchmarks.predict [--data FILE] [--rows N] [--tokens N] [--memory-rows N] [--fp32]

Each side loads the model, reads the rows, answers them and writes a file; only imports aren't timed.
`generate` is batched as in `benchmarks.scoring`. Memory is the peak of a whole command with a tiny random
model, so that the weights hide nothing. Fails unless `predict` is twice as fast, gives the same answers in
fp32, and takes at most 5% more memory for ten times the rows.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from itertools import cycle, islice
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.scoring import MODEL, TICKETS, with_generate
from trainer.distributed import ranks
from trainer.inference.decoders import Prompt
from trainer.local.prompted import PromptedModel
from trainer.model.plan import has_fast_bf16
from tunestack.cli import app

MOST_GROWTH = 1.05
NOTES = 5000  # characters in a further column of the memory's rows, so that keeping the rows would show
# A child's `ru_maxrss` starts from its parent's, so the command reads its own peak.
WITH_PEAK = """\
import re, sys
from tunestack.cli import app
app(sys.argv[1:], standalone_mode=False)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--data", type=Path, default=TICKETS, help="JSON Lines with `prompt`")
    parser.add_argument("--rows", type=int, default=192, help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=64, help="in an answer at most; default: %(default)s")
    parser.add_argument("--memory-rows", type=int, default=1500, help="default: %(default)s")
    parser.add_argument("--fp32", action="store_true", help="even on a machine with fast bf16")
    return parser.parse_args()


def read(file: Path) -> list[dict]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def unlabelled(source: Path, count: int, file: Path, notes: int = 0) -> Path:
    """Numbers the prompts, since our sampler would read equal ones only once."""
    with file.open("w") as lines:
        for number, row in enumerate(islice(cycle(read(source)), count)):
            messages = [{"role": "user", "content": f"{number}. {row['prompt']}"}]
            print(json.dumps({"id": number, "messages": messages, "notes": "x" * notes}), file=lines)
    return file


def command(model: str | Path, data: Path, output: Path, tokens: int) -> list[str]:
    return list(map(str, ["predict", model, "--data", data, "--output", output, "--max-new-tokens", tokens]))


def by_script(name: str, data: Path, output: Path, tokens: int, dtype: torch.dtype) -> None:
    tokenizer, rows = AutoTokenizer.from_pretrained(name), read(data)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(ranks.device())
    stops = model.generation_config.eos_token_id
    model.generation_config.eos_token_id = stops if isinstance(stops, list) else [stops]
    chats = [row["messages"] for row in rows]
    ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    answers = with_generate(model, tokenizer, list(map(Prompt, ids)), tokens)
    with output.open("w") as lines:
        for row, answer in zip(rows, tokenizer.batch_decode(answers, skip_special_tokens=True), strict=True):
            print(json.dumps(row | {"answer": answer.strip()}), file=lines)


def by_predict(name: str, data: Path, output: Path, tokens: int, dtype: torch.dtype) -> None:
    words = command(name, data, output, tokens) + (["--fp32"] if dtype == torch.float32 else [])
    with redirect_stdout(sys.stderr):
        app(words, standalone_mode=False)


def speed(chosen: argparse.Namespace, folder: Path) -> bool:
    in_bf16 = (
        not chosen.fp32 and has_fast_bf16() and PromptedModel.of_model(chosen.model, None).precision == "bf16"
    )
    dtype = torch.bfloat16 if in_bf16 else torch.float32
    data = unlabelled(chosen.data, chosen.rows, folder / "rows.jsonl")
    few = unlabelled(chosen.data, 2, folder / "few.jsonl")
    seconds, cells, answers = [], [], []
    for side in by_script, by_predict:
        side(chosen.model, few, folder / f"{side.__name__}-few.jsonl", 2, dtype)
        started, cpu = time.monotonic(), time.process_time()
        side(chosen.model, data, output := folder / f"{side.__name__}.jsonl", chosen.tokens, dtype)
        seconds.append(time.monotonic() - started)
        cells.append(f"{seconds[-1]:.1f} ({time.process_time() - cpu:.1f})")
        answers.append([row["answer"] for row in read(output)])
    same, ratio = sum(theirs == ours for theirs, ours in zip(*answers, strict=True)), seconds[0] / seconds[1]
    print(
        "| Rows | Precision | `generate`: seconds (of CPU) | `predict` | Speed | Same |\n" + "|---" * 6 + "|"
    )
    print(f"| {chosen.rows} | {dtype} | {' | '.join(cells)} | x{ratio:.2f} | {same} |\n", flush=True)
    return ratio >= 2 and (in_bf16 or same == chosen.rows)


def memory(chosen: argparse.Namespace, folder: Path) -> bool:
    tokenizer, tiny = AutoTokenizer.from_pretrained(chosen.model), folder / "tiny"
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("llama", vocab_size=len(tokenizer), **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tiny)
    tokenizer.save_pretrained(tiny)
    print("| Rows | Data, MB | Peak memory, MB |\n" + "|---" * 3 + "|")
    peaks = []
    for count in chosen.memory_rows, 10 * chosen.memory_rows:
        data = unlabelled(chosen.data, count, folder / f"{count}.jsonl", NOTES)
        words = [sys.executable, "-c", WITH_PEAK, *command(tiny, data, folder / f"{count}.csv", 1)]
        done = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True)
        peaks.append(int(done.stdout.split()[-1]) * 1024)
        print(f"| {count:,} | {data.stat().st_size / 1e6:.0f} | {peaks[-1] / 1e6:.0f} |", flush=True)
    print(f"\nMemory at ten times the rows: x{peaks[1] / peaks[0]:.3f}.")
    return peaks[1] <= MOST_GROWTH * peaks[0]


def main() -> None:
    chosen = options()
    with tempfile.TemporaryDirectory() as folder:
        met = [measure(chosen, Path(folder)) for measure in (speed, memory)]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
