"""Find a model's files, in a folder or on the Hub. Only JSON, text and safetensors are read."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from ...kernels.ops import StartupError

# With the weights, these decide a reply, so the fingerprint covers them.
DEFINING_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    commit: str | None  # what a Hub model's revision resolved to; None for a folder

    @classmethod
    def open(cls, name: str, revision: str | None) -> Self:
        """Fetch the small files only, so that a model we cannot serve is refused cheaply."""
        folder, commit = Path(name).expanduser(), None
        if not folder.is_dir():
            folder = _download(name, revision, [*DEFINING_FILES, "generation_config.json", _INDEX])
            commit = folder.name  # the cache names each snapshot after its commit
        elif revision is not None:
            raise StartupError(f"revision applies to Hub models, and {name} is a folder")
        if not (folder / "config.json").is_file():
            raise StartupError(f"{name} has no config.json")
        return cls(name, folder, commit)

    def json(self, name: str) -> dict[str, Any]:
        """A JSON file's contents, or nothing if the model has no such file."""
        path = self.folder / name
        try:
            contents = json.loads(path.read_bytes()) if path.exists() else {}
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read {path}: {error}") from error
        if not isinstance(contents, dict):
            raise StartupError(f"{path} does not hold a JSON object")
        return contents

    def weight_files(self) -> list[Path]:
        homes = self.json(_INDEX).get("weight_map", {})
        if not isinstance(homes, dict) or not all(isinstance(name, str) for name in homes.values()):
            raise StartupError(f"{self.folder / _INDEX} does not map tensors to file names")
        names = sorted(set(homes.values()))
        if not names or (self.folder / _SINGLE).exists():
            names = [_SINGLE]
        if self.commit:  # a branch may have moved on since the config came
            _download(self.name, self.commit, names)
        for name in names:
            if not (self.folder / name).is_file():
                raise StartupError(f"{self.name} has no {name}; only safetensors weights are read")
        return [self.folder / name for name in names]


class _Bar(tqdm):
    """The Hub's progress bar, kept out of logs."""

    def __init__(self, *args: Any, **options: Any) -> None:
        hidden = options.get("disable") or not sys.stderr.isatty()
        options |= {"disable": hidden, "leave": False}
        super().__init__(*args, **options)  # type: ignore[no-untyped-call, unused-ignore]


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=_Bar)
        )
    except errors.GatedRepoError as error:
        raise StartupError(f"{name} is gated: accept its terms and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"{name} has no revision {revision}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StartupError(f"{name} is neither a folder nor a model on the Hub") from error
    except Exception as error:  # what the HTTP client raises depends on the Hub library's version
        reason = " ".join(str(error).split())[:300]
        raise StartupError(f"{name} is not a folder, and cannot be downloaded: {reason}") from error
