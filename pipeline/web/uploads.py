"""Keeps an uploaded model or device in the home, so that the command shown with a result keeps working."""

import re
from hashlib import sha256
from pathlib import Path

from pipeline.analytic.parameters import count_parameters
from pipeline.ingest.text import read_json
from pipeline.spec.errors import InputError
from pipeline.workflows.catalog import find_device, find_model
from pipeline.workflows.files import write_whole

UPLOADS = {"model": ("A model's config.json", ".json"), "device": ("A device's TOML file", ".toml")}


def keep_upload(home: Path, kind: str, upload: Path) -> Path:
    """The kept file's name is the model's. A file that cannot be read is refused, and not kept."""
    try:
        name = _model_name(upload) if kind == "model" else find_device(str(upload), home).name
    except InputError as error:
        raise InputError(str(error).replace(f"{upload.parent}/", "")) from None
    stem, content = re.sub(r"[^\w.-]", "_", name)[:60].strip(".") or kind, upload.read_bytes()
    kept = home / "uploads" / sha256(content).hexdigest()[:12] / f"{stem}{UPLOADS[kind][1]}"
    write_whole(kept, content, None)
    return kept


def _model_name(upload: Path) -> str:
    """Nearly every such file is called config.json, and so is named after what it says."""
    model, config = find_model(str(upload)), read_json(upload)
    stated = str(config.get("_name_or_path") or "").rstrip("/").rpartition("/")[2]
    for name in (upload.stem, stated):
        if name.strip(". ") and not re.fullmatch(r"config\W*\d*\W*", name, re.IGNORECASE):
            return name
    parameters = count_parameters(model).total
    size = f"{parameters / 1e9:.3g}b" if 1e9 <= parameters < 1e12 else None
    size = size or (f"{parameters / 1e6:.0f}m" if parameters < 1e9 else f"{parameters / 1e12:.3g}t")
    return f"{config.get('model_type', 'model')}-{size}"
