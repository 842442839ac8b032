"""Record your training loop, and audit its traffic: python record_loop.py MODEL DATA"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import splitaudit

model_name, data_path = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(model_name)
tokenizer = AutoTokenizer.from_pretrained(model_name)
optimizer = torch.optim.AdamW(model.parameters(), 5e-5)

with splitaudit.record("loop.capture", model=model_name, cut=2) as capture:
    capture.attach(model)
    for line in Path(data_path).read_text(encoding="utf-8").splitlines()[:16]:
        batch = tokenizer(line, truncation=True, max_length=32, return_tensors="pt")
        model(**batch, labels=batch.input_ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

print(splitaudit.audit(capture="loop.capture", out="runs/loop").summary)
