from rnnstream.engine.plan import Plan
from rnnstream.graph.frame import Port
from rnnstream.models.state import StateLayout

class Runner:
    def __init__(self, plan: Plan, inputs: list[Port], outputs: list[Port], layout: StateLayout) -> None: ...
