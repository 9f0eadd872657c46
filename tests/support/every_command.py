"""Runs each command once on a small simulated orchard, in the current directory and on any operating system."""

import shlex
import signal
import threading
from pathlib import Path

from edge_runtime.deployment.keys import read_public_key
from edge_runtime.sensors.reflectance_file import write_reflectance
from spadmap.cli import main as runtime_main
from tests.support.cameras import make_flight_line, write_dji_capture
from trainer.cli.main import main as trainer_main
from trainer.embedded_broker import run_embedded_broker
from trainer.simulation.orchard import simulate_orchard

FILE_COMMANDS = """
inspect orchard.tif
calibrate card/*0001* --out reflectance.tif
extract orchard.tif --samples readings.csv --out samples.csv
adapt mavic3m samples.csv --target spad --out field.onnx
predict samples.csv --model field.onnx --out predicted.csv
recipe auto
study samples.csv --target spad --recipe recipe.toml --budget quick --jobs 1 --out study
export samples.csv study --line 1 --out exported.onnx
map orchard.tif --model field.onnx --out 葉.tif
map orchard.tif --model field.onnx --out 葉.tif --overwrite
map orchard.tif --model field.onnx --support 0 --out raw.tif
plan 葉.tif --count 3 --out plan.csv
plots 葉.tif --trees --out crowns.geojson
zones 葉.tif --plots crowns.geojson --out zones.csv
change 葉.tif raw.tif --out change.tif
prescribe 葉.tif --cell 4 --rates 120,80,40 --fallback 80 --unit kg/ha --format shapefile --out rx
report 葉.tif --plots crowns.geojson --out report.html
deploy --create-key --key deploy.key
project add farm orchard.tif readings.csv
project update farm
example lab --out lab
map lab/tray --out leaves.tif
"""
RECIPE = """
name = "small"
validation = { scheme = "kfold", folds = 3, inner_folds = 3 }
stage = [{ name = "learner", candidates = [{ features = ["bands"], learners = ["ridge"] }] }]
"""
PROFILE = """
device = "drone"
state = "state"
source = {{ folder = "card", settle_seconds = 0 }}
mqtt = {{ url = "{url}", version = "3.1.1", receiver = "receiver" }}
deploy = {{ keys = ["{key}"], remap = false }}
"""


def run_command(line):
    """Run one command line, and print its name once it has passed."""
    arguments = shlex.split(line)
    main = trainer_main if arguments[0] in trainer_main.commands else runtime_main
    main(arguments, standalone_mode=False)
    print(f"passed: {arguments[0]}", flush=True)


def run_mqtt_commands(url):
    """Run the service until a subscriber has received two maps, then publish a map."""
    Path("profile.toml").write_text(PROFILE.format(url=url, key=read_public_key(Path("deploy.key"))), "utf-8")
    run_command("run profile.toml --check")
    has_service_ended = threading.Event()

    def subscribe_then_interrupt():
        try:
            run_command(f"subscribe {url} --mqtt-version 3.1.1 --out received --serve 0 --secret --count 2 --full")
            run_command(f"deploy field.onnx --mqtt {url} --mqtt-version 3.1.1 --device drone --key deploy.key")
        finally:
            if not has_service_ended.is_set():
                signal.raise_signal(signal.SIGINT)

    threading.Thread(target=subscribe_then_interrupt, daemon=True).start()
    try:
        run_command("run profile.toml")
    finally:
        has_service_ended.set()
    run_command(f"publish 葉.tif --mqtt {url} --mqtt-version 3.1.1 --device laptop")
    run_command("run profile.toml --check")


def run_every_command():
    """Write the inputs to the current directory, and run every command on them."""
    orchard = simulate_orchard(6, 6)
    write_reflectance(orchard.scene, Path("orchard.tif"))
    orchard.write_readings(Path("readings.csv"))
    Path("recipe.toml").write_text(RECIPE, "utf-8")
    for capture_spec in make_flight_line(2):
        write_dji_capture(Path("card"), capture_spec)
    for line in FILE_COMMANDS.strip().splitlines():
        run_command(line)
    with run_embedded_broker() as broker:
        run_mqtt_commands(broker.url)


if __name__ == "__main__":
    run_every_command()
