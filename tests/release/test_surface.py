"""No command, option, JSON key, column, named query or Python name of a release may go or be renamed."""

import pytest

from tests.release.running import all_commands
from tests.release.surface import broken_promises, current_surface, promised_surface
from tests.release.tour import TOUR


def test_every_promised_name_is_still_there(home, workplace):
    pytest.importorskip("torch", reason="the tour traces a profile")
    assert broken_promises(promised_surface(), current_surface(home)) == {}


def test_the_tour_takes_every_command_that_prints_json():
    with_json = {
        name for name, command in all_commands().items() if any("--json" in p.opts for p in command.params)
    }
    missed = {
        name for name in with_json if not any(f"{line} ".startswith(f"{name} ") for line in TOUR.values())
    }
    # This one serves until it is stopped; test_offline reads its document.
    assert missed == {"mlflow-ui"}


def test_removing_or_renaming_breaks_a_promise_and_adding_does_not():
    promised = {"view a": {"x", "y"}, "view b": {"z"}}
    assert broken_promises(promised, {"view a": {"x", "y", "new"}, "view b": {"z"}, "view c": {"w"}}) == {}
    assert broken_promises(promised, {"view a": {"x", "Y"}}) == {"view a": ["y"], "view b": ["z"]}
