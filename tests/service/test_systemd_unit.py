"""The shipped unit's access to serial ports."""

import pytest

from tests.support.processes import REPOSITORY_ROOT


@pytest.mark.parametrize("driver", ["ttyS", "ttyAMA", "ttyTHS", "ttyACM", "ttyUSB"])
def test_unit_can_open_serial_port(driver):
    lines = (REPOSITORY_ROOT / "firmware_configs/spadmap.service").read_text().splitlines()
    assert f"DeviceAllow=char-{driver} rw" in lines
    assert "SupplementaryGroups=dialout" in lines
