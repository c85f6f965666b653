"""mlx-vlm's towers and processors, run a block at a time so that streams go on between. This needs the extra."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, ClassVar

import mlx.core as mx
import numpy as np
import xxhash
from mlx import nn
from mlx_vlm.utils import load_model
from PIL.Image import Image

from lungfish.engine import patches
from lungfish.images.families import Family, Gemma, Idefics, Qwen

Work = Generator[None, None, mx.array]  # It pauses after each block, and gives a row of features for each token.


class Tower(ABC):
    parts: ClassVar[tuple[str, ...]]  # Of mlx-vlm's model.

    def __init__(self, folder: Path, family: Family) -> None:
        """The rest of mlx-vlm's model is never read from its files."""
        whole = load_model(folder, lazy=True)
        self.model = nn.Module()
        for name in self.parts:
            self.model[name] = whole[name]
        del whole
        mx.eval(self.model.parameters())
        self._family = family

    @abstractmethod
    def features(self, picture: Image) -> Work:
        """The picture has the size of its framing."""


class QwenTower(Tower):
    parts = ("vision_tower",)

    def features(self, picture: Image) -> Work:
        from mlx_vlm.models.qwen3_vl.processing_qwen3_vl import Qwen3VLImageProcessor

        tower, area = self.model.vision_tower, picture.width * picture.height
        sizes = {name: getattr(tower.config, name) for name in ("patch_size", "temporal_patch_size")}
        sizes |= {"merge_size": tower.spatial_merge_size, "min_pixels": area, "max_pixels": area}
        inputs = Qwen3VLImageProcessor(**self._family.processor | sizes)([picture])
        patched = mx.array(inputs.pop("pixel_values")).astype(tower.patch_embed.proj.weight.dtype)
        grid = mx.array(inputs["image_grid_thw"])
        return (yield from _by_blocks(tower.blocks, lambda: tower(patched, grid)[0]))


class GemmaTower(Tower):
    parts = ("vision_tower", "embed_vision")

    def __init__(self, folder: Path, family: Family) -> None:
        super().__init__(folder, family)
        patches.look_up_patch_positions(self.model.vision_tower.patch_embedder)

    def features(self, picture: Image) -> Work:
        from mlx_vlm.models.gemma4.processing_gemma4 import Gemma4ImageProcessor

        tower, processor = (
            self.model.vision_tower,
            Gemma4ImageProcessor(**self._family.processor | {"do_resize": False}),
        )
        pixels = mx.array(processor([picture])[0]["pixel_values"])
        features = yield from _by_blocks(tower.encoder.layers, lambda: self.model.embed_vision(tower(pixels))[0])
        # mlx-lm multiplies whatever it is given by this, which is meant for text alone.
        scale: float = self._family.config["text_config"]["hidden_size"] ** 0.5
        return features.astype(mx.float32) / scale


class IdeficsTower(Tower):
    parts = ("vision_model", "connector")

    def features(self, picture: Image) -> Work:
        from transformers import Idefics3ImageProcessorPil  # As mlx-vlm's own processor does.

        processor = Idefics3ImageProcessorPil(**self._family.processor | {"do_resize": False, "do_pad": False})
        tiles = [np.ascontiguousarray(tile) for tile in processor([[picture]])["pixel_values"][0]]
        digests = [xxhash.xxh3_128_digest(tile.data) for tile in tiles]
        computed = {}
        for digest, tile in dict(zip(digests, tiles, strict=True)).items():  # A screenshot's blank tiles are alike.
            computed[digest] = yield from self._tile(mx.array(tile).transpose(1, 2, 0)[None])
        return mx.concatenate([computed[digest] for digest in digests])

    def _tile(self, pixels: mx.array) -> Work:
        tower, side = self.model.vision_model, pixels.shape[1] // self._family.patch
        real = mx.ones((1, side, side), mx.bool_)
        return _by_blocks(tower.encoder.layers, lambda: self.model.connector(tower(pixels, real)[0])[0])


TOWERS: dict[type[Family], type[Tower]] = {Qwen: QwenTower, Gemma: GemmaTower, Idefics: IdeficsTower}


def _by_blocks(blocks: list[Any], run: Callable[[], mx.array]) -> Work:
    """`run` calls each of the blocks in turn. It is used twice with none: to get their input, and from their output."""
    calls = []

    def note(x: mx.array, *arguments: Any, **options: Any) -> mx.array:
        calls.append((x, arguments, options))
        return x

    _run_with(blocks, note, run)
    x, arguments, options = calls.pop()
    mx.eval(x, arguments, options)
    for block in blocks:
        yield
        x = block(x, *arguments, **options)
        mx.eval(x)
    features = _run_with(blocks, lambda *_, **__: x, run)
    mx.eval(features)
    return features


def _run_with(blocks: list[Any], stand_in: Callable[..., mx.array], run: Callable[[], mx.array]) -> mx.array:
    real, blocks[:] = blocks[:], [stand_in]
    try:
        return run()
    finally:
        blocks[:] = real
