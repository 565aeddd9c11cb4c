"""The recipe for a profile's id. It is frozen: a change needs a new number, and leaves stored ids alone."""

from pipeline.spec.profile import Profile
from pipeline.store.records import canonical, flatten_sample
from pipeline.store.rows import content_id, to_json

ID_RECIPE = 1

# Left out: the name, command and notes, which are wording, and the shape, which the samples reflect.
_ORIGIN = (
    "source",
    "model",
    "dtype",
    "attention",
    "device",
    "device_memory_bytes",
    "devices_per_node",
    "cluster",
    "framework",
    "framework_version",
    "library_versions",
    "tags",
)


def profile_id_of(profile: Profile) -> str:
    """Hash the samples, in any order, and what the profile's files say of their origin."""
    info = profile.info
    return content_id(
        {
            "recipe": ID_RECIPE,
            "origin": {name: getattr(info, name) for name in _ORIGIN},
            # An estimate is the same whenever it is made.
            "measured_at": None if info.source == "estimated" else info.measured_at,
            "blocks": [[block.name, block.role, block.count, block.frozen] for block in info.blocks],
            "samples": sorted(to_json(canonical(flatten_sample(sample))) for sample in profile.samples),
            "links": sorted(to_json(canonical(link)) for link in profile.links),
        }
    )
