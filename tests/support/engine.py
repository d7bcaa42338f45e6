"""Use the engine with no Lightning around it."""

from lightning_ckpt.engine.engine import Engine
from lightning_ckpt.engine.loader import load_checkpoint
from lightning_ckpt.engine.requests import LoadRequest, Read, SaveRequest
from lightning_ckpt.options import EngineOptions
from lightning_ckpt.storage import locate


def new_engine(**options):
    return Engine(EngineOptions(**options))


def save(engine, state, path, **request):
    return engine.save(SaveRequest(state=state, path=locate(path), **request))


def load(engine, path, **request):
    return engine.load(LoadRequest(path=locate(path), **request)).state


def load_like(templates, path):
    """Loads each tensor sharded like the template that has its key, and any other whole."""
    request = LoadRequest(
        path=locate(path), map_location=None, weights_only=True, target=lambda info: templates.get(info.key, Read.WHOLE)
    )
    return load_checkpoint(request).state


def buffer_of(engine):
    return engine.resources.stager.buffer
