"""A form whose fields are named after a command's options."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import gradio as gr

from pipeline.spec.errors import InputError, StagewiseError
from pipeline.web.results import refusal_html
from pipeline.web.site import Site
from pipeline.workflows.catalog import device_names, model_names, own_device_files

Options = dict[str, Any]
Updates = dict[Any, Any]
FORM_WIDTH = 460
NOT_GIVEN = ""
_UPLOADS = {"model": ("A model's config.json", ".json"), "device": ("A device's TOML file", ".toml")}
_USERS_AT_ONCE = 8
PRIVATE: dict[str, Any] = {"api_visibility": "private", "show_progress": "minimal"}


class Form:
    """No field takes a path or a Hub id: Gradio refuses a choice that is not in a field's list."""

    def __init__(self, site: Site, tab: str) -> None:
        self.site, self.tab = site, tab
        self.fields: dict[str, Any] = {}
        self.uploads: dict[str, Any] = {}
        self.numbers: dict[str, type] = {}

    def add(
        self, name: str, kind: Callable[..., Any], label: str, value: object = None, **settings: Any
    ) -> Any:
        settings = {"min_width": 90, "elem_id": f"{self.tab}-{name}", **settings}
        self.fields[name] = kind(value=value, label=label, **settings)
        return self.fields[name]

    def text(self, name: str, label: str, value: object = None, empty: str | None = None) -> None:
        """`empty` says what an empty field means."""
        self.add(name, gr.Textbox, label, "" if value is None else str(value), placeholder=empty, max_lines=1)

    def number(
        self, name: str, label: str, value: float | None = None, empty: str | None = None, kind: type = int
    ) -> None:
        # Gradio's own number field drops or rounds what it cannot take, and the user would not be told.
        self.text(name, label, value, empty)
        self.numbers[name] = kind

    def choice(
        self, name: str, label: str, choices: Iterable[object], value: object, empty: str | None = None
    ) -> Any:
        listed = [(empty, NOT_GIVEN)] if empty else []
        return self.add(
            name, gr.Dropdown, label, value, choices=[*listed, *((str(each), each) for each in choices)]
        )

    def model_and_device(self, model: str, device: str, no_device: str | None = None) -> None:
        with gr.Row():
            self.choice("model", "Model", model_names(), model)
            devices = [*device_names(), *own_device_files(self.site.store.home)]
            self.choice("device", "Device", devices, device, no_device)

    def upload_fields(self) -> None:
        with gr.Accordion("Upload your own model or device", open=False), gr.Row():
            for name, (label, suffix) in _UPLOADS.items():
                settings = {"file_types": [suffix], "min_width": 150, "elem_id": f"{self.tab}-{name}-file"}
                self.uploads[name] = gr.File(label=label, height=170, **settings)

    def options(self, values: Mapping[Any, Any]) -> Options:
        """Empty fields are left out, and an upload replaces the choice from the list."""
        given = {name: self._read(name, values[field]) for name, field in self.fields.items()}
        for name, field in self.uploads.items():
            if values[field]:
                given[name] = self.site.keep_upload(values[field], _UPLOADS[name][1])
        return {name: value for name, value in given.items() if value not in (None, NOT_GIVEN)}

    def on_click(
        self, button: Any, answer: Callable[[Options], Updates], message: Any, blank: Updates
    ) -> Any:
        """`blank` is each output without a result: a refusal must not stand beside an old one."""

        def respond(values: Mapping[Any, Any]) -> Updates:
            # Gradio consumes the updates that it is given, so each answer gets copies.
            blanks = {
                output: dict(value) if isinstance(value, dict) else value for output, value in blank.items()
            }
            try:
                return {**blanks, message: "", **answer(self.options(values))}
            except StagewiseError as error:
                return {**blanks, message: refusal_html(error)}

        inputs = {*self.fields.values(), *self.uploads.values()}
        return button.click(respond, inputs, [message, *blank], concurrency_limit=_USERS_AT_ONCE, **PRIVATE)

    def _read(self, name: str, value: Any) -> Any:
        value = value.strip() if isinstance(value, str) else value
        if isinstance(value, bool) and value == self.fields[name].value:
            return None  # A box left as it was is the command's default, and needs no flag.
        if name not in self.numbers or not value:
            return value
        try:
            return self.numbers[name](value)
        except ValueError:
            wanted = "a whole number" if self.numbers[name] is int else "a number, such as 0.5"
            raise InputError(f"{self.fields[name].label} must be {wanted}, not {value[:40]!r}.") from None
