"""The app's routes under ``/app``. Each module has a `build_router`, and only calls the project."""
