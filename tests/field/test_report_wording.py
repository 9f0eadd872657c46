"""The grower's sentences for diagnostics."""

import ast
import re
from pathlib import Path

import edge_runtime
from edge_runtime.core.diagnostics import restore_diagnostic
from edge_runtime.field.report.wording import OMITTED_CODES, SENTENCES, describe_diagnostics

JARGON = r"--\w|spadmap|starter|\badapt|\bpixel|NDVI|\bfly\b|mounting|exposure|panel|\btied?\b|training|model|[{}]"


def list_declared_codes():
    """Return the code of every `DiagnosticType` in the runtime's source."""
    sources = (path.read_text("utf-8") for path in Path(edge_runtime.__file__).parent.rglob("*.py"))
    return {
        node.args[0].value
        for source in sources
        if "DiagnosticType(" in source
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "DiagnosticType"
    }


def test_every_code_has_exactly_one_wording_decision():
    assert not SENTENCES.keys() & OMITTED_CODES
    assert list_declared_codes() == SENTENCES.keys() | OMITTED_CODES


def test_sentences_have_no_option_command_or_advice_for_a_pilot():
    assert [sentence for sentence in SENTENCES.values() if re.search(JARGON, sentence)] == []


def test_codes_with_one_meaning_give_one_sentence():
    diagnostics = [restore_diagnostic("", code) for code in ("panel-stale", "thin-canopy", "panel-skipped")]
    assert describe_diagnostics(diagnostics) == [SENTENCES["panel-stale"]]


def test_note_without_a_code_is_mentioned_but_not_quoted():
    (sentence,) = describe_diagnostics([restore_diagnostic("check its mounting, or fly slower")])
    assert "technical remark" in sentence
