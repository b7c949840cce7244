"""The routes that describe the server: its model, its version, its health and its metrics."""

from importlib import metadata

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from ..api.address import check_name
from ..api.replies import Model, Models, Version
from .service import TheService

router = APIRouter()


@router.get("/v1/models")
async def list_models(service: TheService) -> Models:
    return {"object": "list", "data": [await retrieve_model(service.name, service)]}


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, service: TheService) -> Model:
    check_name(name, service.name)
    return {
        "id": service.name,
        "object": "model",
        "created": service.started,
        "owned_by": "isotoken",
        "max_model_len": service.intake.max_model_len,
        "system_fingerprint": service.fingerprint,
    }


@router.get("/version")
def version(service: TheService) -> Version:
    """Where two servers' fingerprints differ, their parts tell in what."""
    return {
        "version": metadata.version("isotoken"),
        "system_fingerprint": service.fingerprint,
        "fingerprint_parts": dict(service.fingerprint_parts),
    }


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(service: TheService) -> dict[str, str]:
    """200 while requests are taken. The port opens only once the model is loaded."""
    service.bridge.check_health()
    return {"status": "ok"}


@router.get("/metrics", response_class=Response)
async def metrics(service: TheService) -> Response:
    """In Prometheus's text format."""
    return Response(await service.metrics.exposition(), media_type=CONTENT_TYPE_LATEST)
