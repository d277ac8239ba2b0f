"""The page's files. They hold no data, so they need no token: the page calls `/v1` as others do."""

from pathlib import Path

from starlette.responses import Response
from starlette.routing import Route

_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_POLICY = [
    *(f"{kind} 'none'" for kind in ("default-src", "base-uri", "form-action", "frame-ancestors")),
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "require-trusted-types-for 'script'",  # the browser then refuses to parse a string as HTML
]
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def page_routes() -> list[Route]:
    return [
        Route(
            "/" if file.name == "index.html" else f"/static/{file.name}",
            Response(file.read_bytes(), headers=_HEADERS, media_type=media_type),
            methods=["GET"],
        )
        for suffix, media_type in _TYPES.items()
        for file in Path(__file__).with_name("static").glob(f"*{suffix}")
    ]
