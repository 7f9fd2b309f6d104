"""The marks by which the passes that add shuffles and those that remove them leave each other's results alone."""

SHUFFLED = "shuffled"  # the node stands, with a shuffle, for a ConvTranspose
UNSHUFFLED = "unshuffled"  # the node's stride does the work of a shuffle
