"""The type of an array that is stored as JSON."""

from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator


def _convert_to_array(values: Any) -> np.ndarray:
    return np.asarray(values, float)


def _convert_to_list(array: np.ndarray) -> Any:
    return array.tolist()


JsonArray = Annotated[np.ndarray, PlainValidator(_convert_to_array), PlainSerializer(_convert_to_list)]
