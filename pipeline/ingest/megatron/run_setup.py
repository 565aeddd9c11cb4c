"""What a log's argument dump says was launched."""

from collections.abc import Mapping

from pipeline.ingest.megatron.arguments import Arguments, flag_of
from pipeline.ingest.megatron.dump import dump_arguments, framework_of_dump
from pipeline.ingest.megatron.model import has_experts, read_model
from pipeline.ingest.megatron.options import unpriced_values
from pipeline.ingest.megatron.parameters import parameter_remarks
from pipeline.ingest.megatron.plan import read_seq_len, read_strategy
from pipeline.ingest.megatron.training import read_training
from pipeline.ingest.megatron.unmodelled import model_warnings, refused_features, unpriced_flags
from pipeline.spec.errors import OTHER_MODEL, InputError
from pipeline.spec.run import MeasuredRun, RunSetup, widths_of

_FROM_LOG = "from-log"
_CHOICES = ("precision", "grad_dtype", "optimizer", "cuda_graphs", "fp8_param_gather", "fp8_attention")


def read_setup(args: Arguments, parameters: Mapping[int, int], remarks: list[str]) -> RunSetup:
    """`parameters` are the counts that the log printed. `remarks` gains what the price will leave out."""
    devices = args.need("world_size")
    strategy = read_strategy(args, devices)
    training = read_training(args)
    chosen = strategy.layout._asdict() | {name: getattr(training, name) for name in _CHOICES}
    del chosen["selective"]
    if training.padded_experts:
        chosen["moe_routing"] = "token-drop"
    if has_experts(args) and args.values.get("moe_grouped_gemm") == "False":
        chosen["grouped_gemm"] = False
    # Before there were micro-batches, a step took one batch on each replica.
    whole_batch = strategy.layout.micro_batch * strategy.layout.dp if args.has("batch_size") else None
    setup = RunSetup(
        framework=framework_of_dump(args),
        devices=devices,
        seq_len=read_seq_len(args),
        global_batch=args.number("global_batch_size") or whole_batch,
        layers_per_stage=strategy.layers_per_chunk,
        recompute=strategy.recompute,
        flash_attention=training.attention == "flash",
        dtype=training.dtype,
        fused_cross_entropy=training.fused_cross_entropy,
        cross_entropy_fusion_impl=args.text("cross_entropy_fusion_impl") or "native",
        cp_type=training.cp_type,
        **chosen,
    )
    # Of flags with a value, a dump also shows values that nothing uses.
    switches = [flag_of(n) for n in unpriced_flags(args) if args.values.get(n) == "True" and n != "deepspeed"]
    if switches := switches + unpriced_values(args):
        remarks.append(f"It is priced as if it had not passed {', '.join(switches)}.")
    try:
        shape = read_model(args, _FROM_LOG)
    except InputError as error:
        remarks.append(f"Its model could not be read: {error} Give --model.")
        return setup
    remarks += shape.warnings or parameter_remarks(shape, strategy, parameters)
    return setup._replace(shape=shape, widths=widths_of(shape))


def is_other_model(run: MeasuredRun) -> bool:
    """Whether a log's run is priced as another model than it trained, and so says nothing of the cluster."""
    args = dump_arguments(run.arguments, "")
    miscounted = OTHER_MODEL in (run.note or "") and run.setup.shape and run.setup.shape.name == _FROM_LOG
    return bool(model_warnings(args) or refused_features(args) or miscounted)
