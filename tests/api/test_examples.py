"""Every public name has a docstring with an example, which runs as a doctest on small simulated files."""

import doctest
import inspect

import numpy as np
import pandas as pd
import pytest

import spadmap
from tests.support.api_examples import list_method_docstrings, list_public_objects
from trainer.embedded_broker import run_embedded_broker

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("working_directory")]
PUBLIC_OBJECTS = list_public_objects()


@pytest.fixture(scope="module")
def broker_url():
    with run_embedded_broker() as broker:
        yield broker.url


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_example_runs(name, broker_url):
    member = PUBLIC_OBJECTS[name]
    docstring = inspect.cleandoc(member.__doc__ or "")  # not `getdoc`, which would accept a base class's example
    parser = doctest.DocTestParser()
    assert any(not example.options.get(doctest.SKIP) for example in parser.get_examples(docstring)), "no example"
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for text in [docstring, *list_method_docstrings(member)]:
        namespace = {"spadmap": spadmap, "np": np, "pd": pd, "broker_url": broker_url}
        runner.run(parser.get_doctest(text, namespace, name, None, None))
    assert runner.failures == 0
