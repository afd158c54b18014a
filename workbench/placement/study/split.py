"""Which of HOPE's profiles a policy may learn from, and on which it is reported. Fixed before any tuning."""

from itertools import product

# Inception-V3 must be on the training side: the other methods' settings were chosen on it.
TRAINING_NETWORKS, TRAINING_PHONES = ("inception-v3", "pnasnet-mobile"), ("redmi", "vivo_z3")
TEST_NETWORKS, TEST_PHONES = ("inception-v4", "pnasnet-large", "nasnet-large"), ("oneplus5t", "huawei_p40")

TRAINING = (
    *(f"hope/{network}/{phone}" for network, phone in product(TRAINING_NETWORKS, TRAINING_PHONES)),
    "hope/inception-resnet-v2/redmi",  # measured on no other phone
)
TEST = tuple(f"hope/{network}/{phone}" for network, phone in product(TEST_NETWORKS, TEST_PHONES))
