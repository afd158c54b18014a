"""Trains the guide that ships with `beam`, and its control, on the training side of the split:

python -m workbench.placement.study.shipping
"""

from workbench.placement import load
from workbench.placement.beam.evolution import train_guide
from workbench.placement.beam.guide import SHIPPED
from workbench.placement.study.split import TRAINING
from workbench.placement.study.unseen import CONTROL

_STEPS = 2000

if __name__ == "__main__":
    problems = [load(name) for name in TRAINING]
    train_guide(problems, _STEPS, seed=0).save(SHIPPED)
    train_guide(problems, _STEPS, seed=0, network=False).save(CONTROL)
