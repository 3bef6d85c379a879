from support import NUMBERS

from . import draw_input, draw_shape

WEIGHT = 1


def draw(rng, most_elements):
    shape, dtype, inputs = draw_shape(rng, most_elements, True), rng.choice(NUMBERS), []
    for _ in range(2):
        own = [rng.choice([size] * 5 + [1]) for size in shape][rng.choice([0, 0, 0, 1]) :]
        inputs.append(draw_input(rng, "add", rng.choice([dtype] * 7 + [rng.choice(NUMBERS)]), own))
    return "add", inputs, {}
