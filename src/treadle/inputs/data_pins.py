"""Pins each hub data set that has no pin yet."""

from collections.abc import Iterable

from treadle.config.run import Config
from treadle.data.pins import Pin
from treadle.data.sources import location_of, new_pin


def with_pins(config: Config, pins: Iterable[Pin]) -> Config:
    return config.model_copy(update={"data": config.data.model_copy(update={"pinned": list(pins)})})


def pins_for(config: Config, *, training: bool, evaluation: bool) -> list[Pin]:
    """The pins of the config's sources. The flags say which data will be read, and so may get a new one."""
    known = {pin.source: pin for pin in config.data.pinned}
    trained = [*(each.data.train for each in config.sources.values()), config.warmup.data or ""]
    read = [*(trained if training else ()), *(config.data.eval.values() if evaluation else ())]
    for location in map(location_of, read):
        if pin := new_pin(location, known.get(location)):
            known[location] = pin
    used = {location_of(source) for source in (*trained, *config.data.eval.values())}
    return [pin for source, pin in known.items() if source in used]
