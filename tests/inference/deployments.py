"""Builds a deployment from the options of `infer`, with no checkpoint."""

from pipeline.workflows.catalog import find_device, find_model
from pipeline.workflows.inference.request import InferRequest, resolve_deployment


def deployment_for(**options):
    request = InferRequest(**options)
    return resolve_deployment(request, find_model(request.model), find_device(request.device))
