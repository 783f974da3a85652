"""The page at `/`. Its files hold nothing of the server's, so they need no key."""

from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

FILES = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    **{
        f"/page/{one}.js": (f"{one}.js", "text/javascript")
        for one in ("main", "dom", "fleet", "chat")
    },
}
# The browser itself then refuses markup from a string, and anything from elsewhere.
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def page_routes() -> list[Route]:
    def route(path: str, name: str, kind: str) -> Route:
        content = files(__name__).joinpath(name).read_bytes()

        async def send(request: Request) -> Response:
            return Response(content, headers=_HEADERS, media_type=kind)

        return Route(path, send)

    return [route(path, *file) for path, file in FILES.items()]
