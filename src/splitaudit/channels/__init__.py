"""One evaluator for each channel, with its controls and calibration.

To add an evaluator, write a class that satisfies `base.ChannelEvaluator` and list it in
`evaluation.build_evaluator_table`.
"""
