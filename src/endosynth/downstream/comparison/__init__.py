"""The comparison of arms, from dataset splits to verdicts."""
