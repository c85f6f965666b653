"""A runner's vision tower, which is loaded for the first image and may be dropped again."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING

import mlx.core as mx
import structlog

from lungfish.engine.arrays import require_memory
from lungfish.engine.loading import LoadedModel
from lungfish.engine.measure import is_out_of_memory
from lungfish.images.errors import BadImageError
from lungfish.messages.job import Image
from lungfish.model_files import last_writes

if TYPE_CHECKING:
    from lungfish.engine.vision.towers import Tower

log = structlog.get_logger()

# Each step does a bounded part of the work and gives None. The last gives a row of features for each token.
Viewing = Generator[mx.array | None, None, None]


class TowerError(Exception):
    """This runner cannot see at all."""


class Vision:
    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._files = last_writes(loaded.spec) if loaded.sight else {}
        self._tower: Tower | None = None
        self._has_worked = False

    def drop(self) -> None:
        self._tower = None

    def view(self, image: Image) -> Viewing:
        try:
            yield from self._view(image)
        except Exception as error:
            if self._has_worked or is_out_of_memory(error) or isinstance(error, BadImageError):
                raise
            raise TowerError(f"The vision tower of {self._loaded.spec.name} does not run: {error}") from error

    def _view(self, image: Image) -> Viewing:
        loaded = self._loaded
        tower = self._tower = self._tower or self._load()
        yield None
        from lungfish.images.pixels import scaled

        assert loaded.sight
        require_memory(loaded.footprint.seeing([image]))
        work = tower.features(scaled(image.file, image.size, loaded.sight.family.resample))
        while True:
            try:
                with loaded.backend.encoding():
                    next(work)
            except StopIteration as done:
                features: mx.array = done.value.astype(loaded.dtype)
                break
            yield None
        if len(features) != (tokens := sum(end - start for start, end in image.runs)):
            raise ValueError(f"The tower made {len(features)} rows of features for {tokens} tokens.")
        mx.eval(features)
        loaded.backend.raise_errors()
        loaded.gauge.release()
        self._has_worked = True
        yield features

    def _load(self) -> Tower:
        loaded, self._has_worked = self._loaded, False
        if not loaded.sight:
            raise ValueError("this runner's machine lacks the extra or the tower's files")
        if last_writes(loaded.spec) != self._files:
            raise ValueError("the model's files have changed since it was loaded. Run `lungfish restart`")
        require_memory(loaded.footprint.shared(["tower"]))
        from lungfish.engine.vision.towers import TOWERS

        tower = TOWERS[type(loaded.sight.family)](loaded.spec.path, loaded.sight.family)
        loaded.backend.tune_encoder(tower.model)
        loaded.gauge.release()
        log.info("vision tower loaded", model=loaded.spec.name)
        return tower
