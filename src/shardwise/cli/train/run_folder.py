"""The `--out` folder of a training run: its settings, its checkpoint and its finished model."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    """What makes a run the run it is. The mesh is not among them, since it never changes the result."""

    model: str | None
    data: str | None
    data_fingerprint: str
    text_field: str | None
    batch_size: int
    seq_len: int
    seed: int
    dropout: float | None
    clip: float | None
    lr: float
    steps: int | None
    # Version 1 lacks the rest, and means these defaults.
    version: int = 1
    epochs: int | None = None
    train_on: str | None = None
    pack: bool = False
    warmup: float = 0.0
    lr_schedule: str = "constant"
    weight_decay: float = 0.01
    dtype: str = "float32"
    lora: int | None = None
    lora_alpha: float | None = None
    lora_targets: str | None = None
    merge: bool = False
    eval_data: str | None = None
    eval_every: int | None = None


VERSION = 2
# The fingerprint tells whether the documents are the same.
_MAY_CHANGE = ("data", "text_field", "lr", "steps", "version", "dtype", "merge", "eval_data", "eval_every")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint = path / "checkpoint"
        self.model = path / "model"
        self._settings = path / "run.json"

    def check_unused(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"--out names a folder, but {self.path} is a file. Choose another name.")
        if self.checkpoint.exists() or self.model.exists():
            raise ValueError(f"{self.path} already holds a run. Continue it with --resume, or choose another --out.")

    def has_progress(self) -> bool:
        """False for a run that ended before its first checkpoint was whole, and so can only start again."""
        from shardwise.training.checkpoints.manifest import MANIFEST

        return (self.checkpoint / MANIFEST).exists() or self.model.exists()

    def has_run(self) -> bool:
        return self.has_progress() or self._settings.exists()

    def read_settings(self) -> Settings:
        if not self._settings.is_file():
            raise ValueError(f"{self.path} holds no run to resume. Check --out, or leave --resume out to start one.")
        try:
            saved = Settings(**json.loads(self._settings.read_bytes()))
            if all(isinstance(getattr(saved, field.name), field.type) for field in dataclasses.fields(Settings)):  # type: ignore[arg-type]
                return saved
        except (ValueError, TypeError):
            pass
        raise ValueError(f"{self._settings} is damaged, so the run cannot be resumed. Restore it from a copy.")

    def write_settings(self, settings: Settings) -> None:
        draft = self._settings.with_suffix(".draft")
        with open(draft, "w") as file:
            print(json.dumps(dataclasses.asdict(settings), indent=2), file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(self._settings)

    def check_same_run(self, saved: Settings, asked: Settings) -> None:
        for name, before in dataclasses.asdict(saved).items():
            now = getattr(asked, name)
            if name == "data_fingerprint" and saved.version == 1:  # it covered only roles and contents
                now = now.partition("-")[0]
            if name in _MAY_CHANGE or now == before or (name == "epochs" and before and now):
                continue
            if name == "data_fingerprint":
                problem = f"other data ({saved.data or 'the built-in text'}, as it was then)"
            else:
                option = "MODEL" if name == "model" else f"--{name.replace('_', '-')}"
                problem = f"no {option}" if before is None else f"{option} {before}"
                problem = f"{problem}, not {now}" if name != "pack" else option if before else f"no {option}"
            raise ValueError(f"The run in {self.path} has {problem}. Resume it as it was, or choose another --out.")

    @contextlib.contextmanager
    def claimed(self, settings: Settings) -> Iterator[None]:
        """Keeps other runs out of the folder, and writes a new run's settings."""
        from shardwise.training.checkpoints.manifest import locked

        self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path, f"Another run is writing to {self.path}. Choose another --out."):
            if not self.has_progress():
                self.write_settings(settings)
            yield
