"""The output of `flops`."""

from typing import Any

from pipeline.analytic.flops import FlopsReport
from pipeline.report.terminal import print_table, say


def flops_json(report: FlopsReport) -> dict[str, Any]:
    flops, images, grid = report.flops, report.images, report.grid
    return {
        "model": report.model,
        "sequences": report.sequences,
        "tokens": report.tokens,
        "images_per_sequence": images.count if images else 0,
        "vision_tower": ("trained" if images.trained else "frozen") if images else None,
        "patches_per_image": grid.patches if grid else 0,
        "tokens_per_image": grid.tokens if grid else 0,
        "image_encoder_flops": report.image_encoder_flops,
        "text_decoder_flops": report.text_decoder_flops,
        "mtp_flops": flops.of("mtp"),
        "total_flops": flops.total,
        "recompute_flops": report.recompute_flops,
        "parts": [
            {"part": part, "forward_flops": forward, "backward_flops": flops.backward[part]}
            for part, forward in flops.forward.items()
        ],
        "flops_per_device_s": report.flops_per_device_s,
        "device": report.device,
        "dtype": report.dtype,
        "peak_flops_per_device_s": report.peak_flops_per_s,
        "mfu": report.mfu,
        "hfu": report.hfu,
        "notes": list(report.notes),
    }


def print_flops(report: FlopsReport) -> None:
    flops = report.flops
    say(f"{report.model}: one training step of {report.sequences:,} sequence(s), {report.tokens:,} tokens")
    say()
    rows = [
        (part.replace("_", " "), forward, flops.backward[part]) for part, forward in flops.forward.items()
    ]
    rows.append(("total", sum(flops.forward.values()), sum(flops.backward.values())))
    print_table(
        ("part", "forward FLOPs", "backward FLOPs", "both", "share"),
        (
            (
                name,
                f"{ahead:.4e}",
                f"{back:.4e}",
                f"{ahead + back:.4e}",
                f"{(ahead + back) / flops.total:.1%}",
            )
            for name, ahead, back in rows
        ),
    )
    say()
    for label, value in _summary(report):
        say(f"{label + ':':<26}{value}")
    say()
    say("Matrix products only, at 2 FLOPs a multiply-add. Attention that a mask hides is not counted.")


def _summary(report: FlopsReport) -> list[tuple[str, str]]:
    lines = []
    if report.grid and report.images:
        grid, tower = report.grid, "trained" if report.images.trained else "frozen"
        lines += [
            ("Patches per image", f"{grid.patches} ({grid.columns} x {grid.rows}; {grid.tokens} tokens)"),
            ("Image encoder, per image", f"{report.image_encoder_flops} FLOPs (tower {tower})"),
        ]
    lines += [
        ("Text decoder", f"{report.text_decoder_flops} FLOPs"),
        ("Total", f"{report.flops.total} FLOPs"),
    ]
    if report.flops_per_device_s is not None:
        lines.append(("Per device", f"{report.flops_per_device_s / 1e12:.4g} TFLOP/s"))
    if report.mfu is not None and report.peak_flops_per_s:
        peak = f"{report.peak_flops_per_s / 1e12:g} TFLOP/s, the dense {report.dtype} peak of {report.device}"
        rerun = (
            f"with {report.recompute_flops:.4e} FLOPs rerun"
            if report.recompute_flops
            else "with no recompute"
        )
        lines += [("MFU", f"{report.mfu:.1%} of {peak}"), ("HFU", f"{report.hfu:.1%} {rerun}")]
    return lines
