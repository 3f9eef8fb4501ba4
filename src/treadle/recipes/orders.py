"""The `extract` task: one sentence about an order, and a request for its city."""

import random

FIELDS = {
    "customer": "Alice Bruno Chen Dara Elena Farid Grace Hugo Ines Jonas Kiran Lena Marco Nadia Omar Priya",
    "quantity": "2 3 4 5 6 7 8 9 12 15 18 20 24 30 36 48",
    "product": "lamps chairs kettles notebooks candles helmets blankets pencils mirrors baskets clocks ladders",
    "city": "Paris Lisbon Oslo Dublin Madrid Vienna Prague Cairo Tokyo Denver Boston Sydney Lima Toronto Berlin Rome",
    "day": "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
}
SENTENCE = "{customer} ordered {quantity} {product}, to be delivered to {city} on {day}. Give only the city."
TEST_ROWS, TRAIN_ROWS = 100, 2000


def _rows() -> list[dict[str, str]]:
    """Rows about distinct orders, so that no test sentence is seen in training."""
    generator = random.Random(0)
    rows: dict[str, dict[str, str]] = {}
    while len(rows) < TEST_ROWS + TRAIN_ROWS:
        order = {field: generator.choice(values.split()) for field, values in FIELDS.items()}
        prompt = SENTENCE.format(**order)
        rows[prompt] = {"prompt": prompt, "answer": order["city"]}
    return list(rows.values())


def train() -> list[dict[str, str]]:
    return _rows()[TEST_ROWS:]


def test() -> list[dict[str, str]]:
    return _rows()[:TEST_ROWS]
