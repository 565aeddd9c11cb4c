"""A form whose fields are named after a command's options."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gradio as gr

from pipeline.report.html.page import Html
from pipeline.spec.errors import InputError, StagewiseError
from pipeline.web.numbers import without_separators
from pipeline.web.results import notes_html, refusal_html, sentence
from pipeline.web.site import Site
from pipeline.web.uploads import UPLOADS, keep_upload
from pipeline.web.wording import in_fields
from pipeline.workflows.catalog import device_names, model_names, own_device_files

Options = dict[str, Any]
Updates = dict[Any, Any]
FORM_WIDTH = 460
NOT_GIVEN = ""
_USERS_AT_ONCE = 8
PRIVATE: dict[str, Any] = {
    "api_visibility": "private",
    "show_progress": "minimal",
    "concurrency_limit": _USERS_AT_ONCE,
    # By default Gradio drops a click or a pick while the one before is being answered.
    "trigger_mode": "always_last",
}
_SWITCH = {"on": True, "off": False}


class Form:
    """No field takes a path or a Hub id: Gradio refuses a choice that is not in a field's list."""

    def __init__(self, site: Site, tab: str) -> None:
        self.site, self.tab = site, tab
        self.fields: dict[str, Any] = {}
        self._readers: dict[str, Callable[[str], Any]] = {}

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
        def read(text: str) -> Any:
            try:
                return kind(without_separators(text))
            except ValueError:
                wanted = "a whole number" if kind is int else "a number, such as 0.5"
                raise InputError(f"{label} must be {wanted}, not {text[:40]!r}.") from None

        # Gradio's own number field drops or rounds what it cannot take, and the user would not be told.
        self.text(name, label, value, empty)
        self._readers[name] = read

    def numbers(
        self, name: str, label: str, value: object = None, empty: str | None = None, small: bool = True
    ) -> None:
        """One number or several. Unless they are `small`, as degrees are, 512,256 is one number."""
        self.text(name, label, value, empty)
        self._readers[name] = lambda text: without_separators(text, is_list=small)

    def choice(
        self, name: str, label: str, choices: Iterable[object], value: object, empty: str | None = None
    ) -> Any:
        listed = [(empty, NOT_GIVEN)] if empty else []
        return self.add(
            name, gr.Dropdown, label, value, choices=[*listed, *((str(each), each) for each in choices)]
        )

    def choice_or_text(self, name: str, label: str, choices: Iterable[str], empty: str) -> None:
        listed = [(empty, NOT_GIVEN), *((each, each) for each in choices)]
        self.add(name, gr.Dropdown, label, NOT_GIVEN, choices=listed, allow_custom_value=True)
        # Gradio may take the words shown for no choice as typed text.
        self._readers[name] = lambda text: NOT_GIVEN if text == empty else text

    def switch(self, name: str, label: str, empty: str) -> None:
        """On, off, or left to the command, which a checkbox cannot say."""
        self.choice(name, label, _SWITCH, NOT_GIVEN, empty)
        self._readers[name] = _SWITCH.__getitem__

    def model_and_device(
        self, model: str, device: str, no_device: str | None = None, no_model: str | None = None
    ) -> None:
        with gr.Row():
            self.choice("model", "Model", model_names(), model, no_model)
            devices = [*device_names(), *own_device_files(self.site.store.home)]
            self.choice("device", "Device", devices, device, no_device)

    def upload_fields(self) -> None:
        """An upload joins its list and is chosen there, so the list always shows what will be used."""
        with gr.Accordion("Upload your own model or device", open=False):
            with gr.Row():
                files = {
                    name: gr.File(
                        label=label,
                        file_types=[suffix],
                        height=170,
                        min_width=150,
                        elem_id=f"{self.tab}-{name}-file",
                    )
                    for name, (label, suffix) in UPLOADS.items()
                }
            said = gr.HTML(elem_id=f"{self.tab}-uploaded")
        for name, file in files.items():
            file.upload(self._uploader(name), file, [self.fields[name], file, said], **PRIVATE)

    def options(self, values: Mapping[Any, Any]) -> Options:
        """Empty fields are left out."""
        given = {name: self._read(name, values[field]) for name, field in self.fields.items()}
        return {name: value for name, value in given.items() if value not in (None, NOT_GIVEN, [])}

    def reword(self, message: str) -> str:
        return in_fields(message, {name: field.label for name, field in self.fields.items()})

    def notes(self, notes: Sequence[str]) -> Html | None:
        return notes_html([self.reword(note) for note in notes])

    def on_click(
        self, button: Any, answer: Callable[[Options], Updates], message: Any, blank: Updates
    ) -> None:
        """`blank` is each output without a result: a refusal must not stand beside an old one.

        The refusal, or else the first of the outputs, is then scrolled into view.
        """

        def respond(values: Mapping[Any, Any]) -> Updates:
            # Gradio consumes the updates that it is given, so each answer gets copies.
            blanks = {
                output: dict(value) if isinstance(value, dict) else value for output, value in blank.items()
            }
            try:
                return {**blanks, message: "", **answer(self.options(values))}
            except StagewiseError as error:
                return {**blanks, message: refusal_html(self.reword(str(error)))}

        shown = [output.elem_id for output in (message, *blank) if getattr(output, "elem_id", None)]
        answered = button.click(respond, set(self.fields.values()), [message, *blank], **PRIVATE)
        answered.then(None, js=f"() => {{ stagewise.reveal({json.dumps(shown)}); }}")

    def _uploader(self, name: str) -> Callable[[str], tuple[Any, None, Html]]:
        listed, label = list(self.fields[name].choices), self.fields[name].label

        def take(upload: str) -> tuple[Any, None, Html]:
            try:
                kept = keep_upload(self.site.store.home, name, Path(upload))
            except StagewiseError as error:
                return gr.skip(), None, refusal_html(str(error))
            choices = [(f"{kept.stem} (uploaded)", str(kept)), *listed]
            said = sentence(f"{kept.stem} is chosen under “{label}”.")
            return gr.update(choices=choices, value=str(kept)), None, said

        return take

    def _read(self, name: str, value: Any) -> Any:
        value = value.strip() if isinstance(value, str) else value
        if isinstance(value, bool) and value == self.fields[name].value:
            return None  # A box left as it was is the command's default, and needs no flag.
        return self._readers[name](value) if value and name in self._readers else value
