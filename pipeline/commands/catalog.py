"""`stagewise models` and `stagewise devices`."""

from typing import Annotated

import typer

from pipeline.commands import options


def models(
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="A preset, a config.json or its folder, or a Hub id."),
    ] = None,
    as_json: options.Json = False,
    home: options.Home = None,
) -> None:
    """List the model presets, or describe one model and count its parameters.

    Example: stagewise models deepseek-v3
    """
    from pipeline.report.catalog import model_json, print_model, print_models
    from pipeline.report.terminal import print_json, print_warnings
    from pipeline.workflows.catalog import find_model, list_models

    if model is None and as_json:
        print_json([model_json(preset) for preset in list_models()])
    elif model is None:
        print_models(list_models())
    else:
        found = find_model(model)
        print_warnings(found.warnings)
        if as_json:
            print_json(model_json(found))
        else:
            print_model(found)


def devices(
    device: Annotated[
        str | None, typer.Argument(metavar="[DEVICE]", help="A preset, a TOML file, or one of your own.")
    ] = None,
    as_json: options.Json = False,
    home: options.Home = None,
) -> None:
    """List the devices, or describe one.

    Your own device or cluster is a TOML file. Give its path to --device, or save it as devices/NAME.toml in
    the home and use NAME. This one changes a preset:

    \b
      base = "h100-sxm-80gb"
      devices_per_node = 4
      inter_node_gbit_per_node = 800

    Example: stagewise devices h100-sxm-80gb
    """
    from pipeline.report.catalog import device_json, print_device, print_devices
    from pipeline.report.terminal import notice, print_json
    from pipeline.workflows.catalog import find_device, list_devices

    if device is not None:
        found = find_device(device, home)
        if as_json:
            print_json(device_json(found))
        else:
            print_device(found)
        return
    known, warnings = list_devices(home)
    if as_json:
        print_json([device_json(each) for each in known])
    else:
        print_devices(known)
    for warning in warnings:
        notice(warning)
