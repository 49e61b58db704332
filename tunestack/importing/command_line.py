"""Finds the call of TRL, Axolotl or LLaMA-Factory in a container's command, which is read and never run."""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

SHELLS = ("sh", "bash", "dash", "zsh")
VARIABLE = re.compile(r"\$\((\w+)\)|\$\{(\w+)(?::?-([^}]*))?\}|\$(\w+)")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
HERE_DOCUMENT = re.compile(r"(?ms)^([^\n]*)<<-? *['\"]?(\w+)['\"]?([^\n]*)\n(.*?)^\s*\2$")
TRL_TASKS = "sft|dpo|kto|reward|grpo"
TRL_SCRIPT = re.compile(rf"(?:.*/)?(?:run_)?({TRL_TASKS})(?:_modeling)?\.py|trl\.scripts\.({TRL_TASKS})")
LLAMA_FACTORY_SCRIPT = re.compile(
    r"(.*/)?(src/train(_bash)?|llamafactory/launcher)\.py|llamafactory\.launcher"
)


@dataclass(frozen=True)
class ToolCommand:
    """A call of TRL, Axolotl or LLaMA-Factory, as a container's command has it."""

    tool: str
    task: str | None
    launcher: dict[str, Any]
    """The options of torchrun, accelerate, deepspeed or mpirun in front of it."""
    options: dict[str, Any]
    """A file named without an option is under `config`."""
    variables: dict[str, str]
    files: dict[str, str]
    """What the script writes with here-documents, by name."""


def find_call(words: list[str], variables: dict[str, str]) -> ToolCommand | None:
    variables, files = dict(variables), dict[str, str]()
    for command in _commands(words, files):
        command = [_expanded(word, variables) for word in command if word != "export"]
        while command and (assignment := ASSIGNMENT.fullmatch(command[0])):
            variables[assignment[1]], command = assignment[2], command[1:]
        for index, word in enumerate(command):
            name, following = word.rpartition("/")[2], "".join(command[index + 1 : index + 2])
            if name == "trl" and following in TRL_TASKS.split("|"):
                tool, task, rest = "trl", following, index + 2
            elif script := TRL_SCRIPT.fullmatch(word):
                tool, task, rest = "trl", script[1] or script[2], index + 1
            elif name == "axolotl" and following == "train":
                tool, task, rest = "axolotl", "", index + 2
            elif name == "axolotl.cli.train":
                tool, task, rest = "axolotl", "", index + 1
            elif name in ("llamafactory-cli", "llamafactory.cli", "lmf") and following == "train":
                tool, task, rest = "llama-factory", "", index + 2
            elif LLAMA_FACTORY_SCRIPT.fullmatch(word):
                tool, task, rest = "llama-factory", "", index + 1
            else:
                continue
            if command[0] not in ("cp", "curl", "echo", "wget"):
                launcher = _options(command[:index], lists=False)
                return ToolCommand(
                    tool, task or None, launcher, _options(command[rest:], lists=True), variables, files
                )
    return None


def _commands(words: list[str], files: dict[str, str]) -> Iterator[list[str]]:
    flag = next((i for i, word in enumerate(words[:-1]) if re.fullmatch(r"-[a-z]*c[a-z]*", word)), 0)
    if not flag or not any(word.rpartition("/")[2] in SHELLS for word in words[:flag]):
        yield words
        return
    script, arguments = words[flag + 1], words[flag + 3 :]  # between them stands $0
    for found in HERE_DOCUMENT.finditer(script):
        if target := re.search(r"(?:> *|tee +)['\"]?([^\s'\"]+)", f"{found[1]} {found[3]}"):
            files[Path(target[1]).name] = found[4]
    for line in HERE_DOCUMENT.sub("", script).replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=";&|<>")
        lexer.whitespace_split = True
        with suppress(ValueError):  # a quote that runs over several lines: some other command's
            tokens = [word for token in lexer for word in (arguments if token in ("$@", "${@}") else [token])]
            for at in reversed(range(1, len(tokens))):
                if tokens[at - 1] == "2" and tokens[at].startswith(">"):
                    del tokens[at - 1]
            for is_operator, command in groupby(tokens, _is_operator):
                if not is_operator:
                    yield list(command)


def _is_operator(token: str) -> bool:
    return bool(token) and not token.strip(";&|<>")


def _expanded(word: str, variables: dict[str, str]) -> str:
    return VARIABLE.sub(
        lambda found: variables.get(found[1] or found[2] or found[4], found[3] or found[0]), word
    )


def _options(words: list[str], lists: bool) -> dict[str, Any]:
    values: dict[str, list[str]] = {}
    key = None
    for word in words:
        if option := re.fullmatch(r"--?([A-Za-z][\w-]*)(?:[= ](.*))?", word, re.DOTALL):
            key = option[1].replace("-", "_")
            values[key] = [] if option[2] is None else [option[2]]
        elif key and (lists or not values[key]):
            values[key].append(word)
        elif assignment := ASSIGNMENT.fullmatch(word):  # LLaMA-Factory's overrides, after its file
            values[assignment[1]] = [assignment[2]]
        elif lists:
            values.setdefault("config", []).append(word)
    return {
        key: found if len(found) > 1 else "".join(found) if found else "true" for key, found in values.items()
    }
