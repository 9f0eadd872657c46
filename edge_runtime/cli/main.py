"""Entry point of `spadmap`."""

from edge_runtime.cli.calibrate import calibrate
from edge_runtime.cli.change import change
from edge_runtime.cli.common import make_command_group
from edge_runtime.cli.deploy import deploy
from edge_runtime.cli.inspect import inspect
from edge_runtime.cli.map import map_command
from edge_runtime.cli.plan import plan
from edge_runtime.cli.plots import plots
from edge_runtime.cli.prescribe import prescribe_command
from edge_runtime.cli.publish import publish
from edge_runtime.cli.report import report
from edge_runtime.cli.run import run
from edge_runtime.cli.subscribe import subscribe
from edge_runtime.cli.zones import zones


@make_command_group
def main() -> None:
    """Turn drone captures, orthomosaics and lab cubes into chlorophyll maps."""


for command in (
    map_command,
    plan,
    plots,
    zones,
    change,
    prescribe_command,
    report,
    calibrate,
    inspect,
    run,
    deploy,
    publish,
    subscribe,
):
    main.add_command(command)
