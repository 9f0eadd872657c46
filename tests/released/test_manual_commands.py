"""Every command line in the manuals of commits 8b5c69f and aec59b1 is still accepted by the option parser."""

import shlex
from pathlib import Path

import pytest

from tests.support.commands import runtime_main, trainer_main

PROGRAMS = {"spadmap": runtime_main, "spadmap-train": trainer_main}
COMMAND_LINES = sorted(
    {
        line
        for path in Path(__file__).parent.glob("format-*/manual-commands.txt")
        for line in path.read_text("utf-8").splitlines()
    }
)


@pytest.mark.parametrize("command_line", COMMAND_LINES)
def test_released_command_line_parses(command_line):
    program_name, command_name, *arguments = shlex.split(command_line)
    command = PROGRAMS[program_name].commands[command_name]
    with command.make_context(command_name, arguments) as context:  # raises UsageError for a bad option or value
        assert context.args == []
