"""The map page, which serves the receiver and the project's app. Its libraries are in the extra `app`."""

from importlib.util import find_spec

from edge_runtime.core.errors import InputError

_REQUIRED_PACKAGES = ("fastapi", "ifaddr", "nicegui", "prometheus_client", "segno", "trustme", "uvicorn")


def require_app_extra() -> None:
    """Raise InputError unless the page's libraries are installed. Call it before importing a module of this package."""
    missing_packages = [name for name in _REQUIRED_PACKAGES if not find_spec(name)]
    if missing_packages:
        raise InputError(
            f"the map page needs {', '.join(missing_packages)}, which a plain install lacks; "
            'install them with: pip install "spadmap[app]"'
        )
