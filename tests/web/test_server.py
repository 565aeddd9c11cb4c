"""Where the page listens, and who may log in."""

import json
import socket
from http.cookiejar import CookieJar
from urllib.error import HTTPError
from urllib.parse import urlencode, urlsplit
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import pytest

from pipeline.spec.errors import InputError
from pipeline.web import server
from pipeline.web.server import LOGIN_VARIABLES, login_for


@pytest.fixture(autouse=True)
def no_login(monkeypatch):
    for name in LOGIN_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "example.invalid", ""])
def test_any_other_address_needs_a_login(host):
    with pytest.raises(InputError, match="STAGEWISE_UI_USER and STAGEWISE_UI_PASSWORD"):
        login_for(host)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "::1"])
def test_there_is_no_login_but_the_environments(host):
    assert login_for(host) is None


def test_half_a_login_is_refused(cli, monkeypatch):
    monkeypatch.setenv("STAGEWISE_UI_PASSWORD", "x")
    assert "half of a login" in cli("ui", code=2).err


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setattr(server, "find_spec", lambda name: None)
    assert "pip install '.[ui]'" in cli("ui", code=1).err


def test_a_login_is_honoured_on_this_machine_too_and_its_loss_is_explained(running, home, visit):
    login = dict(zip(LOGIN_VARIABLES, ("ana", "pässword"), strict=True))
    opener = build_opener(ProxyHandler({}), HTTPCookieProcessor(CookieJar()))

    def log_in(password):
        opener.open(address + "login", urlencode({"username": "ana", "password": password}).encode()).close()

    with running(home, **login, GRADIO_ANALYTICS_ENABLED="True") as address:
        with pytest.raises(HTTPError, match="400"):
            log_in("password")
        with pytest.raises(HTTPError, match="401"):
            opener.open(address + "config")
        log_in("pässword")
        with opener.open(address + "config") as answer:
            assert json.load(answer)["analytics_enabled"] is False
        # Were it listening on every address, this other one of ours would be taken too.
        with socket.socket() as other:
            other.bind(("127.0.0.2", urlsplit(address).port))

        page = visit(address)
        page.get_by_label("username").fill("ana")
        page.get_by_label("password").fill("pässword")
        page.keyboard.press("Enter")
        page.request.get(address + page.get_by_role("link", name="Sign out").get_attribute("href"))
        page.get_by_role("button", name="Estimate").click()
        page.locator("#lost", has_text="You are signed out").wait_for()
        opener.open(address + "config").close()  # Others who share the login stay signed in.
    page.get_by_role("button", name="Estimate").click()
    page.locator("#lost", has_text="does not answer").wait_for()
