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
        self._search = cache(lambda search_id: load_search(store, search_id, rejections=False))
        self.notices: list[str] = []

    def score(self, stored: StoredRun) -> Scored:
        try:
            return Scored(stored.run, predict(self.case(stored)), run_id=stored.run_id or None)
        except InputError as error:
            return Scored(stored.run, None, str(error), stored.run_id or None)

    def case(self, stored: StoredRun) -> Case:
        linked = self._plan(stored)
        run = as_planned(stored.run, *linked) if linked else stored.run
        basis = self._basis(stored.profile_id, run.setup.device, run.cluster, run.model)
        if self._is_priced_afresh(stored, basis):
            assert basis.profile
            run = replace(run, setup=run.setup._replace(device=run.setup.device or basis.profile.info.device))
            basis = self._basis(None, run.setup.device, basis.cluster, run.model)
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

    def _is_priced_afresh(self, stored: StoredRun, basis: Basis) -> bool:
        """A search's estimate assumes the search's kernels. A log states its own, linked or not."""
        setup, profile = stored.run.setup, basis.profile
        if not (stored.search_id and setup.shape and profile and profile.info.source == "estimated"):
            return False
        has_spec_sheet = known_device(setup.device or profile.info.device, self._store.home) is not None
        has_tower = any(block.role == "vision_layer" for block in profile.info.blocks)
        is_the_searchs = self._search(stored.search_id).profile_id == profile.profile_id
        return has_spec_sheet and is_the_searchs and not has_tower

    def _load_basis(
        self, profile_id: str | None, device_name: str | None, cluster: str | None, model: str | None
    ) -> Basis:
        store, profile = self._store, None
        info = None if profile_id is None else find_profile(store, profile_id).info
        if profile_id is None or info is None:
            device = find_device(device_name, store.home) if device_name else None
            cluster = cluster or (device.cluster if device else None)
            device = device and with_stored_kernels(store, device, cluster, self.notices)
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
