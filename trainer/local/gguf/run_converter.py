"""Runs llama.cpp's converter, with metadata of ours in place of its guesses. It has no option for that.

The arguments are a JSON file with the fields of `convert.Overrides`, the converter's script, and its own.
"""

import json
import runpy
import sys
from pathlib import Path
from typing import Any


def main() -> None:
    import gguf

    overrides = json.loads(Path(sys.argv[1]).read_bytes())
    write_header = gguf.GGUFWriter.write_header_to_file

    def with_overrides(writer: Any, *arguments: Any, **options: Any) -> None:
        for key, value in overrides["metadata"].items():
            add = {bool: writer.add_bool, int: writer.add_uint32, str: writer.add_string}[type(value)]
            add(key, value)
        for token in overrides["shown_tokens"]:
            writer.kv_data[0][gguf.Keys.Tokenizer.TOKEN_TYPE].value[token] = gguf.TokenType.USER_DEFINED
        write_header(writer, *arguments, **options)

    gguf.GGUFWriter.write_header_to_file = with_overrides
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
