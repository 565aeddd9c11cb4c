"""Looks up the profile, device and links that a measured run is priced with."""

from dataclasses import replace
from functools import cache

from pipeline.accuracy.linked import as_planned, other_prediction
from pipeline.accuracy.prediction import Basis, Case, Prediction, build_case, predict
from pipeline.accuracy.scoring import Scored
from pipeline.planning.calibrated import Calibrator
from pipeline.planning.problem import Profiled
from pipeline.spec.errors import InputError
from pipeline.spec.result import Candidate, Search
from pipeline.spec.run import StoredRun
from pipeline.spec.units import parse_size_bytes
from pipeline.store.profiles import find_profile, load_curves, load_profile
from pipeline.store.searches import load_search
from pipeline.store.store import Store
from pipeline.workflows.catalog import find_device, known_device, preset_model
from pipeline.workflows.kernels import device_of_kernels, with_stored_kernels
from pipeline.workflows.network import cluster_links


class RunPricer:
    """Looks up each profile, device and cluster once, and collects what the user should be told."""

    def __init__(
        self, store: Store, calibrator: Calibrator | None = None, memory_limit: str | None = None
    ) -> None:
        self._store = store
        self._calibrator = calibrator
        self._limit_bytes = None if memory_limit is None else parse_size_bytes(memory_limit, "--memory-limit")
        self._basis = cache(self._load_basis)
        self._with_kernels = cache(
            lambda device, name: with_stored_kernels(store, device, name, self.notices)
        )
        self._search = cache(lambda search_id: load_search(store, search_id, rejections=False))
        self.notices: list[str] = []

    def score(self, stored: StoredRun) -> Scored:
        try:
            return Scored(stored.run, predict(self.case(stored)), run_id=stored.run_id or None)
        except InputError as error:
            return Scored(stored.run, None, str(error), stored.run_id or None)

    def standalone(self, stored: StoredRun) -> StoredRun:
        """The run as it is priced, with what it takes from its candidate, and without its link to that."""
        if (linked := self._plan(stored)) is None:
            return stored
        search, run = linked[0], as_planned(stored.run, *linked)
        info, stored = search.problem.profile, replace(stored, search_id=None, rank=None)
        device = run.setup.device or info.device
        # A search's estimate assumes the search's kernels. A log states its own, whether linked or not.
        if (
            run.setup.shape
            and (stored.profile_id, info.source) == (search.profile_id, "estimated")
            and known_device(device, self._store.home)
            and not any(block.role == "vision_layer" for block in info.blocks)
        ):
            run = replace(run, setup=run.setup._replace(device=device), cluster=run.cluster or info.cluster)
            stored = replace(stored, profile_id=None)
        return replace(stored, run=run)

    def case(self, stored: StoredRun) -> Case:
        stored = self.standalone(stored)
        run = stored.run
        basis = self._basis(stored.profile_id, run.setup.device, run.cluster, run.model)
        case = build_case(run.setup, basis, calibrator=self._calibrator, limit_bytes=self._limit_bytes)
        self.notices += case.warnings
        return case

    def beside_its_plan(self, stored: StoredRun, own: Prediction, calibration: str | None) -> str | None:
        """Why the run's candidate predicted something else, if it has one that did."""
        linked = self._plan(stored)
        return other_prediction(stored.run, own, *linked, calibration) if linked else None

    def _plan(self, stored: StoredRun) -> tuple[Search, Candidate] | None:
        if stored.search_id is None:
            return None
        search = self._search(stored.search_id)
        return search, next(each for each in search.result.candidates if each.rank == stored.rank)

    def _load_basis(
        self, profile_id: str | None, device_name: str | None, cluster: str | None, model: str | None
    ) -> Basis:
        store, profile = self._store, None
        info = None if profile_id is None else find_profile(store, profile_id).info
        if profile_id is None or info is None:
            device = find_device(device_name, store.home) if device_name else None
            cluster = cluster or (device.cluster if device else None)
            device = device and self._with_kernels(device, cluster)
        elif not info.blocks:
            known = known_device(device_name or info.device, store.home)
            device = device_of_kernels(load_profile(store, profile_id), known, self.notices)
            cluster = cluster or info.cluster
        else:
            profile = Profiled(profile_id, info, load_curves(store, profile_id))
            if device_name and info.device and device_name.lower() != info.device.lower():
                self.notices.append(
                    f"Warning: runs on {device_name} are priced from a profile of {info.device}."
                )
            device, cluster = known_device(info.device or device_name, store.home), cluster or info.cluster
            model = info.model
        links = cluster_links(store, cluster, asked=False)
        return Basis(device, profile, cluster, links, preset_model(model) if model else None)
