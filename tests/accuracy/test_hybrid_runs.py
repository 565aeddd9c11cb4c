"""The public runs of Mamba-2 hybrids."""

import csv
from statistics import median


def test_hybrids_are_priced_in_time_and_memory(cli, data, tmp_path):
    rows = list(csv.DictReader((data / "runs" / "modern.csv").read_text().splitlines()))
    with (tmp_path / "hybrids.csv").open("w") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(row for row in rows if row["layer_pattern"])
    runs = [
        run
        for run in cli("validate", tmp_path / "hybrids.csv", "--json").json["runs"]
        if run["status"] == "ok"
    ]
    assert len(runs) > 15 and median(abs(run["time_error"]) for run in runs) < 0.15
    memory_errors = [abs(run["memory_error"]) for run in runs if run["measured_peak_memory_bytes"]]
    assert len(memory_errors) > 2 and max(memory_errors) < 0.15
