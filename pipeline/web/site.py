"""What the page's tabs share, and the files that pass between a browser and the server."""

import re
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from secrets import token_hex

from pipeline.store.store import Store
from pipeline.workflows.files import write_whole


@dataclass(frozen=True)
class Site:
    store: Store
    scratch: Path
    """Gradio's folder for uploads and downloads. It goes when the page stops."""
    track: str | None
    mlflow_address: str | None
    """Where links to the home's own MLflow begin; None if there are to be none."""

    def keep_upload(self, upload: str, suffix: str) -> str:
        """Copy it into the home, so that the command shown with a result still works later."""
        content = Path(upload).read_bytes()
        stem = re.sub(r"[^\w.-]", "_", Path(upload).stem)[:60].strip(".")
        # A file named config.json would give the model its folder's name.
        name = "uploaded-model" if stem.lower() in ("", "config") else stem
        kept = self.store.home / "uploads" / sha256(content).hexdigest()[:12] / f"{name}{suffix}"
        write_whole(kept, content, home=None)
        return str(kept)

    def offer_download(self, name: str, text: str) -> str:
        path = self.scratch / token_hex(16) / name
        write_whole(path, text.encode(), home=None)
        return str(path)
