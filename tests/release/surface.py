"""Lists every name that scripts may rely on. `python -m tests.release.surface` writes them to surface.txt."""

import contextlib
import inspect
import json
import os
import re
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import get_args, get_type_hints

import pipeline
from pipeline.profiler.worker.adapter import Adapter, Workload
from tests.release.running import HERE, all_commands, run
from tests.release.tour import take_tour

SNAPSHOT = HERE / "surface.txt"
# Objects whose keys are data, such as the reasons that occurred.
_OPEN_OBJECTS = ("rejections", "tags", "environment", "options")


def keywords_of(function):
    (options,) = get_args(function.__annotations__["options"])
    return set(get_type_hints(options))


def _commands():
    for name, command in all_commands().items():
        options = [each for each in command.params if each.param_type_name == "option"]
        spellings = {word for each in options for word in (*each.opts, *each.secondary_opts)}
        yield f"command stagewise {name}".strip(), spellings


def _python():
    yield "python pipeline", set(pipeline.__all__)
    for name in pipeline.__all__:
        if inspect.isfunction(function := getattr(pipeline, name)):
            named = set(inspect.signature(function).parameters) - {"options"}
            yield f"python pipeline.{name}", named | keywords_of(function)
    yield "python Adapter", {name for name in vars(Adapter) if not name.startswith("_")}
    yield "python Workload", set(inspect.signature(Workload).parameters)


def _sql():
    def columns(query):
        return {row["column_name"] for row in json.loads(run(["sql", f"DESCRIBE {query}", "--json"]))}

    for view in json.loads(run("sql 'SHOW TABLES' --json")):
        yield f"view {view['name']}", columns(view["name"])
    from pipeline.store.named_queries import named_queries

    for query in named_queries():
        parameters = set(re.findall(r"\$\w+", query.sql))
        yield f"query {query.name}", parameters | columns("\n" + re.sub(r"\$\w+", "NULL::VARCHAR", query.sql))


def _keys(place, value):
    if isinstance(value, list):
        for each in value:
            yield from _keys(f"{place}[]", each)
    elif isinstance(value, dict):
        yield place, set(value)
        for key, inner in value.items():
            if key not in _OPEN_OBJECTS:
                yield from _keys(f"{place}.{key}", inner)


def current_surface(home):
    """Place -> the names in it."""
    documents = take_tour(home)
    keys = (pair for label, document in documents.items() for pair in _keys(f"json {label} $", document))
    surface = defaultdict(set)
    for place, names in (*_commands(), *_python(), *_sql(), *keys):
        surface[place] |= names
    return dict(surface)


def promised_surface():
    lines = (line.partition(":") for line in SNAPSHOT.read_text(encoding="utf-8").splitlines())
    return {place: set(json.loads(names)) for place, _, names in lines}


def broken_promises(promised, current):
    """What is gone. What is new breaks nothing."""
    gone = {place: names - current.get(place, set()) for place, names in promised.items()}
    return {place: sorted(names) for place, names in gone.items() if names or place not in current}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        os.environ.update(STAGEWISE_HOME=f"{folder}/home", STAGEWISE_TRACK="none")
        found = current_surface(Path(folder, "home"))
    for where, lost in broken_promises(promised_surface() if SNAPSHOT.exists() else {}, found).items():
        print(f"No longer promised, which breaks users' scripts: {where}: {' '.join(lost)}")
    text = "".join(f"{place}: {json.dumps(sorted(names))}\n" for place, names in sorted(found.items()))
    SNAPSHOT.write_text(text, encoding="utf-8")
    print(f"Wrote {SNAPSHOT}")
