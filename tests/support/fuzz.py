"""Coverage-guided fuzzing of spadmap's own parsers: python -m tests.support.fuzz PARSER [LIBFUZZER OPTIONS].

`make fuzz` runs each for a while. A parser may accept its input or raise a SpadmapError; anything else is a finding.
"""

import contextlib
import logging
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(
    include=[
        "edge_runtime.io",
        "edge_runtime.core.bands",
        "edge_runtime.features.formula",
        "edge_runtime.sensors.cameras",
        "edge_runtime.sensors.cubes.scaling",
        "trainer.samples",
    ]
):
    from edge_runtime.core.errors import SpadmapError
    from tests.support.parsers import PARSERS


def main(name, *options):
    """Fuzz the parser `name`. `options` are passed to libFuzzer."""
    logging.disable()
    warnings.simplefilter("ignore")
    parser = PARSERS[name]
    with tempfile.TemporaryDirectory() as temp_directory:
        corpus = Path(temp_directory, "corpus")
        corpus.mkdir()
        for index, seed in enumerate(parser.make_seeds(Path(temp_directory))):
            (corpus / str(index)).write_bytes(seed)

        def parse_input(content):
            with contextlib.suppress(SpadmapError):
                parser.read(Path(temp_directory), content)

        atheris.Setup([name, str(corpus), "-rss_limit_mb=2000", "-timeout=10", *options], parse_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
