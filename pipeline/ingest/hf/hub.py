"""Fetches the config of a Hugging Face model id, and never its weights or its code."""

import logging
import os
import re
from pathlib import Path

from pipeline.ingest.hf.config import CONFIG_NAME
from pipeline.spec.errors import InputError, StagewiseError
from pipeline.spec.limits import MAX_DOCUMENT_BYTES, check_limit

HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?", re.ASCII)
"""OWNER/NAME, or OWNER/NAME@REVISION."""
_TIMEOUT_S = 5
_INSTEAD = f"give a local {CONFIG_NAME} or a preset (stagewise models)"


def fetch_config(repository: str, revision: str | None) -> Path:
    """The file in the Hub's own cache, which also answers when there is no network."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    import huggingface_hub as hub
    from huggingface_hub import constants, errors

    # Not through the environment: that is read once, and the library may have been imported already.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    absent = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.EntryNotFoundError)
    try:
        # One short request first: on a node without a network, the download itself retries for minutes.
        url = hub.hf_hub_url(repository, CONFIG_NAME, revision=revision)
        size = hub.get_hf_file_metadata(url, timeout=_TIMEOUT_S).size
        check_limit(f"The {CONFIG_NAME} of {repository}", size or 0, MAX_DOCUMENT_BYTES, "bytes")
        return Path(hub.hf_hub_download(repository, CONFIG_NAME, revision=revision))
    except InputError:
        raise
    except errors.HFValidationError:
        raise InputError(f"{repository} is no local path and no valid Hugging Face id. Check it.") from None
    except errors.GatedRepoError:
        failure: StagewiseError = InputError(
            f"{repository} is gated. Accept its terms and set HF_TOKEN, or {_INSTEAD}."
        )
    except absent:
        raise InputError(
            f"{repository} is no local path, and the Hugging Face Hub has no {CONFIG_NAME} under that id"
            f"{' and revision' if revision else ''}. Check it, set HF_TOKEN if it is private, or {_INSTEAD}."
        ) from None
    except Exception as error:  # The Hub's HTTP library, and so its errors, change between versions.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        cause = "HF_HUB_OFFLINE is set" if isinstance(error, errors.OfflineModeIsEnabled) else cause
        failure = StagewiseError(
            f"{repository} is no local path, and the Hugging Face Hub could not be reached for its "
            f"{CONFIG_NAME} ({cause}). Check the network, or {_INSTEAD}."
        )
    cached = hub.try_to_load_from_cache(repository, CONFIG_NAME, revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    raise failure


def fetch_beside(repository: str, revision: str | None, name: str) -> bool:
    """Puts a further small file beside the config, if the repository has it. False if that is not known."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        url = hub.hf_hub_url(repository, name, revision=revision)
        if (hub.get_hf_file_metadata(url, timeout=_TIMEOUT_S).size or 0) > MAX_DOCUMENT_BYTES:
            return False
        hub.hf_hub_download(repository, name, revision=revision)
    except errors.EntryNotFoundError:
        pass
    except Exception:  # As above.
        return hub.try_to_load_from_cache(repository, name, revision=revision) is not None
    return True
