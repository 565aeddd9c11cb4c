"""`snapshot`: a copy of the store for SQL clients, whose open connection would block every writer."""

from pathlib import Path

from pipeline.spec.errors import InputError
from pipeline.store.snapshot import copy_store
from pipeline.store.store import Store
from pipeline.workflows.files import SNAPSHOT, drafted, is_same_file, refuse_own_files, require_folder


def take_snapshot(store: Store, target: Path | None = None, replace: bool = False) -> Path:
    """The default copy, in the home, is always replaced."""
    default = store.home / SNAPSHOT
    target = (target or default).expanduser().resolve()
    is_default = target == default.resolve() and not is_same_file(target, store.path)
    if not is_default:
        refuse_own_files(target, store.home)
        if target.is_file() and not replace:
            raise InputError(f"{target} exists. Add --force to replace it.")
    if target.exists() and not target.is_file():
        raise InputError(f"{target} is a folder or a device. Give a file, such as {target / SNAPSHOT}.")
    if not store.path.exists():
        raise InputError(f"There is no store in {store.home} yet. Check --home, or run stagewise demo.")
    require_folder(target)
    with drafted(target, None if is_default else store.home) as draft:
        copy_store(store, draft, target)
    return target
