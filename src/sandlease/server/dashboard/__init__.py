"""The dashboard: one page with no data in it. Its script asks the API, with the user's token."""

import base64
import hashlib
from collections.abc import Awaitable, Callable
from importlib import resources

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response


def dashboard() -> Callable[[Request], Awaitable[Response]]:
    page, style, script = (
        (resources.files(__name__) / name).read_text(encoding="utf-8")
        for name in ("page.html", "style.css", "script.js")
    )
    page = page.replace("<style></style>", f"<style>{style}</style>")
    page = page.replace("</script>", f"{script}</script>")
    rules = (
        "default-src 'none'",
        f"style-src {_hash(style)}",
        f"script-src {_hash(script)}",
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        # No text can become markup, even through a slip in the script.
        "require-trusted-types-for 'script'",
    )
    headers = {
        "Content-Security-Policy": "; ".join(rules),
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-cache",
    }

    async def show(request: Request) -> Response:
        return HTMLResponse(page, headers=headers)

    return show


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
