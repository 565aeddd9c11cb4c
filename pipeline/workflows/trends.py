"""`trends`: one model across clusters, devices, versions and dates."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from pipeline.history.trends import (
    DatedProfile,
    ThroughputRow,
    Trends,
    best_throughputs,
    commonest_sharding,
    cost_rows,
)
from pipeline.spec.checks import check_size
from pipeline.spec.errors import InputError, did_you_mean
from pipeline.spec.profile import ProfileInfo
from pipeline.store.filters import Filters, parse_time
from pipeline.store.profiles import StoredProfile, list_profiles
from pipeline.store.searches import SearchSummary, list_searches
from pipeline.store.store import Store
from pipeline.store.trends import commonest_workload, model_ids, points_by_profile


def trends(
    store: Store,
    filters: Filters,
    tp: int | None = None,
    micro_batch: int | None = None,
    seq_len: int | None = None,
) -> Trends:
    """Block costs are read at one point: where most profiles have a sample, as far as it is not given."""
    sizes = {"tp": tp, "micro_batch": micro_batch, "seq_len": seq_len}
    given = {name: size for name, size in sizes.items() if size is not None}
    for name, size in given.items():
        check_size(f"--{name.replace('_', '-')}", size)
    with store.read():
        model, model_id = _one_model(store, _matching(store, filters)[0], filters)
        profiles, searches = _matching(store, replace(filters, model=model_id))
        ids = [profile.profile_id for profile in profiles]
        workload = commonest_workload(store, ids, given)
        workload = workload or commonest_workload(store, ids, {"tp": tp} if tp else {})
        if workload is None:
            raise InputError(f"No profile of {model} has a sample" + (f" at tp {tp}." if tp else "."))
        points = points_by_profile(store, ids, workload)
    dated = [
        DatedProfile(each.profile_id, _dated_at(each), each.info, points.get(each.profile_id, ()))
        for each in reversed(profiles)
    ]
    sharding = commonest_sharding(dated)
    micro_batch, seq_len = micro_batch or workload.micro_batch, seq_len or workload.seq_len
    costs = cost_rows(dated, sharding, micro_batch, seq_len)
    throughputs = best_throughputs(map(_throughput, searches), {d.profile_id: d.dated_at for d in dated})
    notes = []
    if others := sorted(
        {each.info.model for each in profiles if each.info.model.casefold() != model.casefold()}
    ):
        notes.append(f"Profiles of {', '.join(others)} are included: the sizes are those of {model}.")
    if missing := sum(row.model_us is None for row in costs):
        notes.append(
            f"The curves of {missing} of the {len(costs)} profiles do not reach this point. "
            "Choose another with --tp, --micro-batch and --seq-len."
        )
    if not throughputs:
        notes.append("Throughput comes from stored searches, and none matches. Run stagewise search.")
    return Trends(model, sharding, micro_batch, seq_len, costs, throughputs, tuple(notes))


def _matching(store: Store, filters: Filters) -> tuple[list[StoredProfile], list[SearchSummary]]:
    """With the profiles of matching searches, since a search has a cluster, date and tags of its own."""
    searches = [each for each in list_searches(store, filters) if each.best_strategy]
    profiles = [each for each in list_profiles(store, filters) if each.info.blocks]
    if others := {each.profile_id for each in searches} - {each.profile_id for each in profiles}:
        of_model = list_profiles(store, Filters(model=filters.model))
        profiles += [each for each in of_model if each.profile_id in others]
    return profiles, searches


def _one_model(store: Store, profiles: Sequence[StoredProfile], filters: Filters) -> tuple[str, str]:
    """Its newest name, and its id."""
    ids = model_ids(store)
    models = {ids[profile.profile_id]: profile.info for profile in reversed(profiles)}
    if len(models) > 1:
        uses = Counter(info.model.casefold() for info in models.values())
        choices = sorted(
            info.model if uses[info.model.casefold()] == 1 else f"{model_id} ({info.model}, {_sizes(info)})"
            for model_id, info in models.items()
        )
        names = ", ".join(choices[:20])
        raise InputError(f"Trends follow one model, and {len(models)} match: {names}. Choose with --model.")
    for model_id, info in models.items():
        return info.model, model_id
    known = {profile.info.model for profile in list_profiles(store)}
    near = did_you_mean(filters.model, known) if filters.model and filters.model not in known else ""
    raise InputError(f"No stored profile matches.{near} List them with stagewise profiles.")


def _sizes(info: ProfileInfo) -> str:
    return f"{info.layers} layers" + (f" of width {info.shape.hidden}" if info.shape else "")


def _dated_at(profile: StoredProfile) -> str:
    measured_at = profile.info.measured_at
    return (parse_time(measured_at, "measured_at") if measured_at else profile.stored_at).isoformat()


def _throughput(search: SearchSummary) -> ThroughputRow:
    return ThroughputRow(
        search.search_id,
        search.created_at.isoformat(),
        search.profile_id,
        search.profile,
        search.cluster,
        search.device,
        search.framework_version,
        search.nodes * search.devices_per_node,
        search.global_batch,
        search.seq_len,
        search.best_strategy or "",
        search.best_step_time_s or 0.0,
        search.best_tokens_per_device_s or 0.0,
        search.best_mfu,
        lora_rank=search.lora_rank,
        packed_mean_len=search.packed_mean_len,
    )
