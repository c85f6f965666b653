"""From a folder of weights to a pooling model that is tuned and measured."""

from dataclasses import dataclass

import structlog
from mlx import nn

from lungfish.engine import patches
from lungfish.engine.backends import Backend
from lungfish.engine.loading import read_weights, unloadable
from lungfish.engine.measure import Gauge
from lungfish.engine.pooling.decoder import DecoderNetwork, open_decoder
from lungfish.engine.pooling.encoder import EncoderNetwork, open_encoder
from lungfish.engine.pooling.network import Network
from lungfish.messages.control import Share
from lungfish.models.recipe import Recipe, read_recipe
from lungfish.settings import ModelSpec, Settings

log = structlog.get_logger()


@dataclass(frozen=True)
class PoolingModel:
    spec: ModelSpec
    recipe: Recipe
    network: Network
    backend: Backend
    gauge: Gauge


def prepare_pooling(
    spec: ModelSpec, settings: Settings, backend: Backend, restarted: bool = False, share: Share | None = None
) -> PoolingModel:
    recipe, gauge = read_recipe(spec), Gauge(settings, share)
    if recipe.assumed:
        log.warning("no sentence-transformers file says how this model pools", model=spec.name, assumed=recipe.modes[0])
    room = gauge.make_room(spec, wait=restarted)
    with patches.noting_files() as stored:
        model = open_network(spec, recipe)
    network: Network
    if recipe.encoder:
        stored.clear()
        network = EncoderNetwork(spec, recipe, model, backend, gauge)
        log.info("model loaded", model=spec.name, device=backend.device, path=backend.compute_path, steps=network.steps)
    else:
        read_weights(model, stored, backend)
        network = DecoderNetwork(spec, recipe, model, backend, gauge, room)
    return PoolingModel(spec, recipe, network, backend, gauge)


def open_network(spec: ModelSpec, recipe: Recipe) -> nn.Module:
    """Checks the files' headers against the config, and reads no weights yet."""
    try:
        return open_encoder(spec, recipe) if recipe.encoder else open_decoder(spec)
    except Exception as error:
        raise unloadable(spec, error) from error
