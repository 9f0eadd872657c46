"""The `spadmap` command. Each subcommand imports its libraries when it runs, so that `--help` is fast."""

import os

# Otherwise pydantic reads the metadata of every installed package, as soon as a command's options are imported.
os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
