"""Fetches one file, config.json, for a Hugging Face model id."""

import logging
import os
import re
from pathlib import Path

from pipeline.ingest.hf_config import CONFIG_NAME
from pipeline.spec.errors import InputError, StagewiseError

HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?", re.ASCII)
"""OWNER/NAME, or OWNER/NAME@REVISION."""
_TIMEOUT_S = 5


def fetch_config(repository: str, revision: str | None) -> Path:
    """The file in the Hub's own cache, which also answers when there is no network."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from huggingface_hub import errors, hf_hub_download

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    instead = f"give a local {CONFIG_NAME} or a preset (stagewise models)"
    try:
        return Path(hf_hub_download(repository, CONFIG_NAME, revision=revision, etag_timeout=_TIMEOUT_S))
    except errors.GatedRepoError:
        raise InputError(f"{repository} is gated. Accept its terms and set HF_TOKEN, or {instead}.") from None
    except errors.LocalEntryNotFoundError:
        cause = "there is no network connection to it, or HF_HUB_OFFLINE is set"
    except (
        errors.RepositoryNotFoundError,
        errors.RevisionNotFoundError,
        errors.EntryNotFoundError,
        errors.HFValidationError,
    ):
        raise InputError(
            f"{repository} is no local path, and the Hugging Face Hub has no {CONFIG_NAME} under that id"
            f"{' and revision' if revision else ''}. Check it, set HF_TOKEN if it is private, or {instead}."
        ) from None
    except Exception as error:  # The Hub's HTTP library, and so its errors, change between versions.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
    raise StagewiseError(
        f"{repository} is no local path, and its {CONFIG_NAME} could not be fetched from the Hugging Face "
        f"Hub: {cause}. Try again with a network, or {instead}."
    )
