"""An accelerator as its spec sheet gives it, with the links of the cluster that it sits in."""

from dataclasses import dataclass

from pipeline.spec.errors import InputError
from pipeline.spec.rates import Rate

PEAK_KEYS = {
    "fp32": "fp32_tflops",
    "bf16": "bf16_tflops",
    "fp16": "fp16_tflops",
    "fp8": "fp8_tflops",
    "int8": "int8_tops",
    "fp4": "fp4_tflops",
}
"""Each type's key in a device file."""


@dataclass(frozen=True)
class Device:
    name: str
    memory_bytes: int
    memory_bytes_per_s: float
    peaks: tuple[tuple[str, float], ...]
    """Dense FLOP/s by dtype (fp32, bf16, fp16, fp8, int8, fp4), for the types that it has units for."""
    intra_node_bytes_per_s: float
    """One way, for one device, to all its peers together."""
    inter_node_bytes_per_s: float
    """One way, for one device, with all of a node's devices sending."""
    devices_per_node: int = 8
    generation: str = "unknown"
    """volta, turing, ampere, ada, hopper, blackwell, cdna3, ascend-910b or biren: whose rates it borrows."""
    link: str = ""
    mesh: bool = False
    """Each peer has its own wire and no switch, so a smaller group gets a smaller share of the link."""
    inter_node_assumed: bool = True
    """The inter-node link is a typical value, not the user's own."""
    intra_node_latency_us: float | None = None
    inter_node_latency_us: float | None = None
    """Per hop of a collective. None takes the estimate's default."""
    doubtful: tuple[str, ...] = ()
    """The figures, by their keys in a device file, on which sources disagree or that none confirms."""
    note: str = ""
    cluster: str | None = None
    nvlink_domain: int | None = None
    """The devices that the in-node link joins, where it reaches beyond one host: 72 in an NVL72 rack."""
    visible_memory_bytes: int | None = None
    """The total that torch reports, where that is less than `memory_bytes`."""
    host_bytes_per_s: float = 32e9
    """One way, between one device and its host's memory."""
    sustained_flops_per_s: float | None = None
    """What large 16-bit matrix products reach, if known. Borrowed kernel rates are scaled to it."""
    power_w: float | None = None
    """Its power limit, which sets its clock in a long run."""
    base: str | None = None
    """The preset that a device file starts from."""
    measured_rates: tuple[Rate, ...] = ()
    """The user's own kernel rates. `analytic.rates.device_rates` fills in the rest."""

    @property
    def usable_memory_bytes(self) -> int:
        return self.visible_memory_bytes or self.memory_bytes

    def domain(self, devices_per_node: int | None = None) -> int:
        """How many devices talk over the in-node link, on hosts that use `devices_per_node` of theirs."""
        per_node = devices_per_node or self.devices_per_node
        return per_node * max(1, (self.nvlink_domain or 0) // max(per_node, self.devices_per_node))

    @property
    def default_dtype(self) -> str:
        """The type that people train in on this device."""
        return next((dtype for dtype in ("bf16", "fp16") if dtype in dict(self.peaks)), "fp32")

    def peak_flops_per_s(self, dtype: str) -> float:
        for known, peak in self.peaks:
            if known == dtype:
                return peak
        raise InputError(
            f"{self.name} has no {dtype} peak: it lacks the units, or the figure is not known. Its types "
            f"are {', '.join(dict(self.peaks))}. Use --dtype {self.default_dtype}, or give the figure in "
            "a device file."
        )
