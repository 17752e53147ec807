"""The prompts that `fastguide calibrate` uses if it is given none. They vary in subject, style, light and length."""

PROMPTS = (
    "a close-up portrait of an old fisherman in a yellow raincoat, overcast light",
    "a watercolour of a mountain village in autumn",
    "three ripe pears on a blue plate",
    "a crowded night market in the rain, with neon signs reflected in the puddles",
    "a golden retriever running along a beach",
    "a minimalist logo of a paper crane, black on white",
    "an isometric drawing of a small bakery, in pastel colours",
    "a macro photo of frost on a spider's web",
    "a cargo ship in a storm, oil painting with heavy brush strokes",
    'a wooden shop sign that reads "OPEN LATE"',
    "an anime girl reading on a train at sunset",
    "a pair of white sneakers, studio product photo",
    "an aerial view of rice terraces in the morning mist, with a lone farmer on a path and mountains far behind",
    "a brass robot watering houseplants in a sunlit kitchen",
    "a pencil sketch of a cathedral",
    "darkness, and a single candle",
    "two children flying a red kite on a green hill",
    "a bowl of ramen, steaming, seen from above",
    "pixel art of a desert with a cactus and a huge moon",
    "a modern living room with a grey sofa and large windows",
)
