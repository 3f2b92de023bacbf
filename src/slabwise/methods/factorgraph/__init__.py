"""The partially labelled pairwise factor graph: learning, and labelling the nodes."""
