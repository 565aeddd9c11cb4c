"""Finds the profile, device and links that a measured run is priced with, as a search would choose them."""

from dataclasses import replace
from functools import cache

from pipeline.accuracy.defaults import calibrated, calibration_warnings, default_efficiency
from pipeline.accuracy.prediction import Basis, Case, build_case, predict
from pipeline.accuracy.scoring import Scored
from pipeline.spec.device import Device
from pipeline.spec.errors import InputError
from pipeline.spec.problem import Problem
from pipeline.spec.run import RunSetup, StoredRun
from pipeline.spec.units import parse_size_bytes
from pipeline.store.calibrations import load_calibration
from pipeline.store.profiles import find_profile, load_curves
from pipeline.store.store import Store
from pipeline.workflows import network
from pipeline.workflows.catalog import find_device, preset_model


class RunPricer:
    """Looks up each profile, device and cluster once, and collects what the user should be told."""

    def __init__(self, store: Store, calibration: str | None = None, memory_limit: str | None = None) -> None:
        self._store = store
        self._calibration = None if calibration is None else load_calibration(store, calibration)
        self._limit_bytes = None if memory_limit is None else parse_size_bytes(memory_limit, "--memory-limit")
        self._basis = cache(self._load_basis)
        self._cluster_links = cache(lambda cluster: network.cluster_links(store, cluster, asked=False))
        self._preset = cache(preset_model)
        self.notices: list[str] = []

    def score(self, stored: StoredRun) -> Scored:
        try:
            return Scored(stored.run, predict(self.case(stored)), run_id=stored.run_id or None)
        except InputError as error:
            return Scored(stored.run, None, str(error), stored.run_id or None)

    def case(self, stored: StoredRun) -> Case:
        run, setup = stored.run, stored.run.setup
        basis = self._basis(stored.profile_id, setup.device)
        described = basis.profile or basis.device
        cluster = run.cluster or (described.cluster if described else None)
        if basis.profile:
            case = self._from_profile(setup, basis, cluster)
        else:
            if not setup.shape and not any(setup.widths) and run.model:
                setup = setup._replace(shape=self._preset(run.model))
            case = self._from_estimate(setup, basis.device, cluster)
        problem = self._calibrated(case.problem, stored, cluster)
        if self._limit_bytes:
            problem = replace(problem, job=replace(problem.job, memory_limit_bytes=self._limit_bytes))
        return case._replace(problem=problem)

    def _from_estimate(self, setup: RunSetup, device: Device | None, cluster: str | None) -> Case:
        measured = self._cluster_links(cluster)
        if device is None or not measured.points:
            return build_case(setup, Basis(device))
        has_experts = bool(setup.shape.experts if setup.shape else setup.widths.experts)
        device = network.as_measured(
            device, measured, default_efficiency(device, setup.framework), has_experts
        )
        case = build_case(setup, Basis(device))
        return self._with_links(
            case, network.with_cluster(case.problem.curves.links, measured, elsewhere=True)
        )

    def _from_profile(self, setup: RunSetup, basis: Basis, cluster: str | None) -> Case:
        info, device = basis.profile, basis.device
        assert info
        if info.shape is None:
            # The shape says whether the embedding is tied, which changes memory and traffic.
            shape = setup.shape or self._preset(info.model)
            info = replace(info, shape=shape if shape and shape.layers == info.layers else None)
        case = build_case(setup, basis._replace(profile=info))
        links = network.with_cluster(
            case.problem.curves.links, self._cluster_links(cluster), cluster != info.cluster
        )
        efficiency = default_efficiency(device) if device else None
        return self._with_links(case, network.with_spec_sheet(links, device, efficiency, case.problem.job))

    def _with_links(self, case: Case, links: network.Links) -> Case:
        self.notices += links.notes
        curves = replace(case.problem.curves, links=links.points)
        return case._replace(problem=replace(case.problem, curves=curves))

    def _calibrated(self, problem: Problem, stored: StoredRun, cluster: str | None) -> Problem:
        if self._calibration is None:
            return problem
        setup, profile = stored.run.setup, problem.profile
        self.notices += calibration_warnings(
            self._calibration,
            device=profile.device,
            cluster=cluster,
            framework=setup.framework or profile.framework,
            framework_version=setup.framework_version or profile.framework_version,
            profile_id=None if profile.source == "estimated" else stored.profile_id,
        )
        return replace(problem, runtime=calibrated(problem.runtime, self._calibration))

    def _load_basis(self, profile_id: str | None, device_name: str | None) -> Basis:
        if profile_id is None:
            return Basis(find_device(device_name, self._store.home) if device_name else None)
        with self._store.read():
            info, curves = find_profile(self._store, profile_id).info, load_curves(self._store, profile_id)
        if device_name and info.device and device_name.lower() != info.device.lower():
            self.notices.append(f"Warning: runs on {device_name} are priced from a profile of {info.device}.")
        name = info.device or device_name
        try:
            return Basis(find_device(name, self._store.home) if name else None, info, curves)
        except InputError:
            # A profile needs no spec sheet, so its device may be one that we have never heard of.
            return Basis(None, info, curves)
