"""Scores of predictions against the ground truth, the policy and the verdict. Importing it does not import torch."""
