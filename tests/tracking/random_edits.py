"""Edits a store at random through the command line, and holds MLflow to what the SQL views say."""

import json
import random
import re
from collections import Counter

import pytest

from pipeline.tracking.client import connect
from pipeline.tracking.destination import Destination
from tests.store.values import add_profile, add_search

LAYERS = 64
LABELS = ("cluster", "device", "model", "framework_version")


class Editor:
    """Each public method is one edit. It returns the command, or None if the store has nothing to edit so."""

    def __init__(self, store, cli, folder, seed):
        self.store, self.cli, self.folder, self.rng = store, cli, folder, random.Random(seed)
        self.files, self.mark = [], f"seed{seed}"

    def _any(self, query):
        rows = self.cli("sql", f"{query} ORDER BY ALL", "--json").json
        return self.rng.choice(rows)["id"] if rows else None

    def _search(self):
        # By name, since ids are random and the edits must not be.
        return self._any("SELECT name AS id FROM searches")

    def _ingest(self, file):
        search = self._search()
        return search and ("ingest", file, "--candidate", f"{search}:{self.rng.randint(1, 2)}")

    def search(self):
        scale, name = self.rng.choice((1, 2)), f"search-{self.rng.random():.6f}"
        profile = add_profile(
            self.store, f"profile-{scale}", scale + len(self.mark) / 7, model=f"gpt-{self.mark}"
        )
        add_search(self.store, *profile, candidates=2, name=name)
        return "track", name

    def ingest(self):
        file = self.folder / f"run-{len(self.files)}.csv"
        layers, time_s = self.rng.choice((LAYERS, LAYERS, LAYERS, 24)), round(1 + self.rng.random(), 4)
        header = "devices,seq_len,global_batch,micro_batch,tp,pp,layers,step_time_s,peak_memory_gib"
        file.write_text(f"{header}\n16,2048,64,1,2,2,{layers},{time_s},{10 * time_s}\n")
        self.files.append(file)
        return self._ingest(file)

    def move(self):
        return self._ingest(self.rng.choice(self.files)) if self.files else None

    def label_search(self):
        search, key = self._search(), self.rng.choice("ab")
        edits = (
            ("--tag", f"{key}={self.rng.randrange(3)}"),
            ("--remove-tag", key),
            ("--name", f"n{self.rng.random()}"),
        )
        return search and ("label", "search", search, *self.rng.choice(edits))

    def label_profile(self):
        profile, label = self._any("SELECT name AS id FROM profiles"), self.rng.choice(LABELS)
        value = self.rng.choice(
            [f"{self.mark}-{label}-1", f"{self.mark}-{label}-2", *[""] * (label != "model")]
        )
        edits = ((f"--{label.replace('_', '-')}", value), ("--tag", "a=profile"), ("--remove-tag", "a"))
        return profile and ("label", "profile", profile, *self.rng.choices(edits, (3, 1, 1))[0])

    def delete_run(self):
        run = self._any("SELECT run_id AS id FROM measured_runs")
        return run and ("delete", "run", run, "--yes")

    def delete_search(self):
        search = self._search()
        return search and ("delete", "search", search, "--yes")

    def delete_profile(self):
        profile = self._any("SELECT name AS id FROM profiles")
        return profile and ("delete", "profile", profile, "--with-searches", "--yes")


EDITS = {
    Editor.search: 2,
    Editor.ingest: 5,
    Editor.move: 4,
    Editor.label_search: 4,
    Editor.label_profile: 3,
    Editor.delete_run: 3,
    Editor.delete_search: 1,
    Editor.delete_profile: 0.5,
}


def edit_at_random(store, cli, folder, monkeypatch, seed, steps, uri=None):
    """Most edits must update MLflow themselves. Others are made with --track none, and `track` follows."""
    monkeypatch.setattr("pipeline.tracking.sync.search_html", lambda _: "report")
    monkeypatch.delenv("STAGEWISE_TRACK")
    editor, history, is_behind = Editor(store, cli, folder, seed), [], False
    edits = [Editor.search, *editor.rng.choices(list(EDITS), list(EDITS.values()), k=steps)]
    for edit in (*edits, Editor.delete_profile):
        command = edit(editor) or editor.search()
        is_tracked = command[0] == "track" or editor.rng.random() < 0.75
        history.append((*command, *(() if is_tracked else ("--track", "none"))))
        cli(*history[-1])
        is_behind = is_behind or not is_tracked
        if is_behind and (editor.rng.random() < 0.5 or edit is Editor.delete_profile):
            history.append(("track",))
            cli("track")
            is_behind = False
        if not is_behind:
            assert in_mlflow(store, uri, editor.mark) == in_store(cli), history
    changes = cli("track", "--json").json
    assert changes["new_runs"] == changes["updated_runs"] == changes["deleted_runs"] == 0
    return history


def in_store(cli):
    def rows(view):
        return cli("sql", f"FROM {view}", "--json").json

    def labels(row):
        return {name: row[name] for name in LABELS} | {"experiment": row["model"], "tags": row["tags"] or {}}

    runs = rows("measured_runs ORDER BY stored_at")
    found = {f"profile:{row['profile_id']}": labels(row) for row in rows("profiles")}
    for search in rows("searches"):
        key = search["search_id"]
        shared = labels(search) | {"name": search["name"]}
        found[f"search:{key}"] = shared | {"views": [search["name"]]}
        for plan in rows(f"candidates WHERE search_id = '{key}'"):
            linked = [run for run in runs if (run["search_id"], run["rank"]) == (key, plan["rank"])]
            counted = [run for run in linked if run["layers"] == LAYERS]
            found[f"candidate:{key}:{plan['rank']}"] = shared | {
                "parent": f"search:{key}",
                "params": (search["device"], str(plan["pp"])),
                "step_time_s": pytest.approx(plan["step_time_s"]),
                "runs": [(run["run_id"], "ok" if run in counted else "left") for run in linked],
                "times_s": list(enumerate(run["step_time_s"] for run in counted)),
                "peaks_gib": list(enumerate(pytest.approx(run["peak_memory_gib"]) for run in counted)),
            }
    return found


def in_mlflow(store, uri, mark):
    """The runs of the experiments with this mark in their name, since other tests use the server too."""
    with connect(Destination(store.home, uri)) as client:
        experiments = {each.experiment_id: each for each in client.search_experiments() if mark in each.name}
        runs = client.search_runs(list(experiments)) if experiments else []
        ids = {run.info.run_id: run.data.tags["stagewise.id"] for run in runs}
        assert set(Counter(ids.values()).values()) <= {1}
        views = [
            (key.rpartition(".")[2], json.loads(text)["name"].split()[2])
            for experiment in experiments.values()
            for key, text in experiment.tags.items()
            if key.startswith("mlflow.sharedViewState.") and not key.endswith(".candidates")
        ]
        assert {f"search:{key}" for key, _ in views} <= set(ids.values())

        def history(run, name):
            points = client.get_metric_history(run.info.run_id, name) if name in run.data.metrics else []
            return sorted((point.step, point.value) for point in points)

        def shown(run):
            tags = run.data.tags
            assert run.info.status == "FINISHED"
            found = {name: tags.get(name) for name in LABELS} | {
                "experiment": experiments[run.info.experiment_id].name.removeprefix("stagewise/"),
                "tags": {key.removeprefix("tag."): tags[key] for key in tags if key.startswith("tag.")},
            }
            if tags["kind"] == "profile":
                return found
            found["name"] = tags["search_name"]
            assert found["name"] in run.info.run_name
            if tags["kind"] == "search":
                return found | {"views": [name for key, name in views if key == tags["search_id"]]}
            verdicts = re.findall(r"\b([0-9a-f]{16}) (\w+)", tags.get("measured_runs", ""))
            return found | {
                "parent": ids.get(tags["mlflow.parentRunId"]),
                "params": (run.data.params.get("device"), run.data.params["pp"]),
                "step_time_s": run.data.metrics["step_time_s"],
                "runs": verdicts,
                "times_s": history(run, "measured_step_time_s"),
                "peaks_gib": history(run, "measured_peak_memory_gib"),
            }

        return {ids[run.info.run_id]: shown(run) for run in runs}
