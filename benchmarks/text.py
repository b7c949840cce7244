"""A model folder for benchmarks that need text: a real shape, and a tokenizer that covers it.

The tokenizer is SmolLM2's with made-up words appended to its vocabulary, so every token that random
weights can draw has some text. No merge leads to those words, so encoding is unchanged.
"""

import json
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from huggingface_hub import hf_hub_download

from .support.shapes import SHAPES

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SOURCE_VARIABLE = "ISOTOKEN_BENCH_TOKENIZER"
SOURCE_HELP = f"A folder with SmolLM2's tokenizer.json and tokenizer_config.json, not {SOURCE}."

_SPACE = "Ġ"  # as a byte-level vocabulary spells it
_ONSETS = [*"bcdfghklmnprstvw", "br", "ch", "pl", "sh", "st", "th", "tr"]
_ENDINGS = ["", "", "", "d", "l", "n", "ng", "r", "s", "t"]


def write_model(folder: str | Path, name: str, source: str | Path | None = None) -> Path:
    """The tokenizer comes from the folder `source`, or from SOURCE_VARIABLE's, or from the Hub."""
    shape = SHAPES[name]
    source = source or os.environ.get(SOURCE_VARIABLE)
    tokenizer = _read("tokenizer.json", source)
    settings = _read("tokenizer_config.json", source)
    vocabulary = tokenizer["model"]["vocab"]
    words = _words()
    while len(vocabulary) < shape["vocab_size"]:
        vocabulary.setdefault(next(words), len(vocabulary))
    settings |= {
        "tokenizer_class": "PreTrainedTokenizerFast",  # which takes tokenizer.json as it is
        "vocab_size": shape["vocab_size"],
        "model_max_length": shape["max_position_embeddings"],
    }
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for file, contents in (
        ("config", shape),
        ("tokenizer", tokenizer),
        ("tokenizer_config", settings),
    ):
        (folder / f"{file}.json").write_text(json.dumps(contents))
    return folder


def _read(file: str, source: str | Path | None) -> dict:
    path = Path(source, file) if source else Path(hf_hub_download(SOURCE, file))
    return json.loads(path.read_bytes())


def _words() -> Iterator[str]:
    draw = random.Random(0)
    while True:
        syllables = [draw.choice(_ONSETS) + draw.choice("aeiou") for _ in range(draw.randint(1, 3))]
        yield _SPACE * (draw.random() < 0.7) + "".join(syllables) + draw.choice(_ENDINGS)


def main(
    folder: Path,
    model: str = "llama-8b",
    tokenizer: Annotated[Path | None, typer.Option(help=SOURCE_HELP)] = None,
) -> None:
    """Write a folder for `isotoken serve FOLDER --load-format dummy`."""
    write_model(folder, model, tokenizer)


if __name__ == "__main__":
    typer.run(main)
