from benches.sides import on_whip


class Driver(on_whip.Driver):
    suffix = ".py"
