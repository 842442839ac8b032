"""Audit a model on a text file: python audit_model.py MODEL DATA"""

import sys

import splitaudit

model_name, data_path = sys.argv[1:]
report = splitaudit.audit(
    model=model_name, data=data_path, cut=2, steps=8, documents=16, secret={"record": r"MRN_\d+"}, out="runs/model"
)

print(report.verdict, "-", report.summary)
for metric, rate in report.channels["forward"].readings[0].recovered.items():
    print(f"{metric}: {rate.hits} of {rate.total}, {rate.low:.0%} to {rate.high:.0%}")
