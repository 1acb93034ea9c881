"""Drive the system's Chromium, and fail on any console error or request to another host."""

import contextlib
import shutil

import pytest

_KEEP_TO_ITSELF = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    if (program := shutil.which("chromium")) is None:
        pytest.skip("Chromium is not on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_KEEP_TO_ITSELF)


@contextlib.contextmanager
def logged_in(browser, link, **options):
    """A page. A test that expects a refusal takes it out of `page.complaints`."""
    origin = "/".join(link.split("/")[:3])
    base_url = link.partition("login?")[0]
    options = {"viewport": {"width": 1400, "height": 900}, "base_url": base_url, **options}
    with browser.new_context(**options) as context:
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.complaints = []

        def note_request(request):
            if not request.url.startswith((f"{origin}/", f"blob:{origin}/", "data:")):
                page.complaints.append(f"A request to {request.url}")

        context.on("request", note_request)
        page.on("console", lambda line: line.type == "error" and page.complaints.append(line.text))
        page.on("pageerror", lambda error: page.complaints.append(str(error)))
        context.request.get(link, max_redirects=0)
        yield page
        assert page.complaints == []


def visit(page, path):
    page.goto(path)
    page.wait_for_selector("[aria-busy]", state="detached")
