"""Write a defense, and audit it against an attacker who knows it: python own_defense.py MODEL DATA"""

import sys

import splitaudit


class SignsOnly:
    """Send the sign of each number, with a straight-through gradient."""

    def apply(self, rows, context):
        quantized_rows = rows.sign() * rows.abs().mean(-1, keepdim=True)
        return rows + (quantized_rows - rows).detach()


model_name, data_path = sys.argv[1:]
report = splitaudit.audit(model=model_name, data=data_path, cut=2, steps=8, documents=16, defense=SignsOnly())
print(report.summary)
print(f"It adds {report.price.added_loss:.2f} nats of held-out loss.")
