"""The browser demo."""

import os

from latentmark.errors import require_extra


def launch(host: str | None = None, port: int | None = None) -> None:
    """Serve the demo until it is interrupted."""
    if os.environ.get("SPACES_ZERO_GPU"):
        import spaces

        # ZeroGPU starts an app only if it registers a GPU function. The demo finishes on the CPU in less time than
        # attaching a GPU takes, so it never calls one, and uses none of a visitor's quota.
        spaces.GPU(_do_nothing)
    with require_extra("app"):
        from latentmark.app.layout import serve_demo
    serve_demo(host, port)


def _do_nothing() -> None:
    pass
